//! Accepts connections, bounds their number and their waits, and drains them.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::sleep;

use super::access::LocalAddress;
use super::socket::Socket;
use super::{App, router};

/// The connections that may be open beyond those with a request. Later ones wait in the system's backlog.
const SPARE_CONNECTIONS: usize = 512;

const MAX_HEAD_BYTES: usize = 32 << 10;

/// The pause after `accept` has failed, as it does while the process has no descriptor to spare.
const ACCEPT_PAUSE: Duration = Duration::from_millis(50);

/// Serves until `stop` completes, and then until every request that has begun is answered.
pub(crate) async fn serve(listener: TcpListener, app: Arc<App>, stop: impl Future<Output = ()>) {
    let patience = app.options.limits.patience;
    let places = Arc::new(Semaphore::new(app.capacity + SPARE_CONNECTIONS));
    let (router, drain) = (router(app), watch::Sender::new(()));
    let accept = async {
        while let Ok(place) = places.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let (router, drain) = (router.clone(), drain.subscribe());
            tokio::spawn(async move {
                // A connection's errors are its client's.
                converse(stream, router, patience, drain).await.ok();
                drop(place);
            });
        }
    };
    tokio::select! { () = accept => {}, () = stop => {} }
    drop(listener);
    drain.send_replace(());
    drain.closed().await;
}

async fn converse(
    stream: TcpStream,
    router: Router,
    patience: Duration,
    mut drain: watch::Receiver<()>,
) -> io::Result<()> {
    // Each token is a small write that must not wait for the next.
    stream.set_nodelay(true)?;
    let (local, router) = (LocalAddress(stream.local_addr()?.ip()), TowerToHyperService::new(router));
    let service = service_fn(move |mut request: hyper::Request<_>| {
        request.extensions_mut().insert(local);
        router.call(request)
    });
    let mut socket = Socket::new(stream, patience);
    let mut http = http1::Builder::new();
    // The wait for a head includes the time between two requests.
    http.timer(TokioTimer::new()).header_read_timeout(patience).max_header_size(MAX_HEAD_BYTES);
    let mut connection = Box::pin(http.serve_connection(TokioIo::new(&mut socket), service));
    let outcome = tokio::select! {
        outcome = &mut connection => outcome,
        _ = drain.changed() => {
            connection.as_mut().graceful_shutdown();
            connection.as_mut().await
        }
    };
    drop(connection);
    outcome.map_err(io::Error::other)?;
    socket.linger().await;
    Ok(())
}
