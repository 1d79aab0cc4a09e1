//! A server's life: it binds, serves and drains.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use raddle::Engine;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;

use crate::error::{Error, Result};
use crate::http::{self, App};
use crate::language::Language;
use crate::options::ServerOptions;

/// The threads that prepare requests. More would take the cores from the engine.
const PREPARING_THREADS: usize = 4;

/// llguidance recurses along a schema's references. Only the part that is used takes memory.
const PREPARING_STACK_BYTES: usize = 256 << 20;

/// The connections that may wait to be accepted.
const BACKLOG: u32 = 1024;

/// An address that has been claimed, so that its faults show before a model is loaded. It refuses connections until it
/// runs, so that a balancer passes over a replica that is still loading.
#[derive(Debug)]
pub struct Server {
    socket: TcpSocket,
    address: SocketAddr,
    options: ServerOptions,
}

/// A turn in the life of a server that [runs](Server::run).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notice {
    /// It answers requests.
    Listening,
    /// It takes no more, and finishes those that it has.
    Draining,
}

impl Server {
    /// Claims an address, if the options are safe for it. With port 0 the system chooses one.
    pub fn bind(address: SocketAddr, options: ServerOptions) -> Result<Self> {
        options.access.check(address)?;
        let claim = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            // On Unix it lets a server restart at once. On Windows it would let another take the port.
            socket.set_reuseaddr(cfg!(unix))?;
            socket.bind(address)?;
            Ok(Self { address: socket.local_addr()?, socket, options })
        };
        claim().map_err(|cause| Error::Listen { address, cause })
    }

    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Serves until the process gets SIGINT or SIGTERM, and then drains. A second signal cuts that short. It runs as
    /// many requests at once as the engine has sequences.
    pub fn run(self, engine: Engine, language: Language, notify: impl Fn(Notice)) -> Result<()> {
        let drain = Notify::new();
        runtime()?.block_on(async {
            let ((listener, app), mut signal) = (self.listen(engine, language)?, signals()?);
            notify(Notice::Listening);
            let twice = async {
                signal().await;
                notify(Notice::Draining);
                drain.notify_one();
                signal().await;
            };
            tokio::select! {
                () = http::serve(listener, app, drain.notified()) => {}
                () = twice => {}
            }
            Ok(())
        })
    }

    /// Like [`run`](Self::run), but it leaves signals alone, and drains when `stop` completes. That is first
    /// polled once it listens.
    pub fn run_until(self, engine: Engine, language: Language, stop: impl Future<Output = ()>) -> Result<()> {
        runtime()?.block_on(async {
            let (listener, app) = self.listen(engine, language)?;
            http::serve(listener, app, stop).await;
            Ok(())
        })
    }

    fn listen(self, engine: Engine, language: Language) -> Result<(TcpListener, Arc<App>)> {
        let Self { socket, address, options } = self;
        let app = Arc::new(App::new(engine, language, options)?);
        Ok((socket.listen(BACKLOG).map_err(|cause| Error::Listen { address, cause })?, app))
    }
}

fn runtime() -> io::Result<Runtime> {
    let mut builder = Builder::new_current_thread();
    builder.max_blocking_threads(PREPARING_THREADS).thread_stack_size(PREPARING_STACK_BYTES);
    builder.thread_name("raddle-prepare").enable_all().build()
}

/// A function that waits for the next request to end.
#[cfg(unix)]
fn signals() -> io::Result<impl AsyncFnMut()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move || tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} })
}

#[cfg(windows)]
fn signals() -> io::Result<impl AsyncFnMut()> {
    let mut interrupt = tokio::signal::windows::ctrl_c()?;
    Ok(async move || interrupt.recv().await.unwrap_or_default())
}
