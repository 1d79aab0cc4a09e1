//! The device and its queue, with wgpu's errors turned into faults.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};

use raddle_backend::Fault;
use raddle_gpu::{Features, Ledger, Limits};

use crate::adapter::Adapter;
use crate::native;
use crate::testing::Sabotage;

/// The size of the blocks that wgpu carves smaller buffers from. Its own choices leave hundreds of MiB unused, which no
/// budget has planned for.
const BLOCK_BYTES: u64 = 8 << 20;

const SUBGROUP_FEATURES: wgpu::Features = wgpu::Features::SUBGROUP
    .union(wgpu::Features::SUBGROUP_BARRIER)
    .union(wgpu::Features::COMPUTE_PIPELINE_SUBGROUP_SIZE);

/// What a backend shares with its memory and its executables.
pub(crate) struct Context {
    pub(crate) device: wgpu::Device,
    pub(crate) queue: wgpu::Queue,
    pub(crate) limits: Limits,
    pub(crate) ledger: Ledger,
    /// Why the device cannot be used any more. From then on no buffer can be mapped, and wgpu frees none before its
    /// work has ended, so that work can no longer touch anything that the host sees.
    failure: Arc<OnceLock<Fault>>,
    pub(crate) sabotage: Arc<Sabotage>,
}

impl Context {
    /// Asks for `features` and `limits` and no more, so that wgpu refuses whatever oversteps them, and for those of
    /// the `extras` that the adapter has.
    pub(crate) fn new(
        Adapter { raw: adapter, info, sabotage, .. }: &Adapter,
        features: &Features,
        limits: Limits,
        extras: wgpu::Features,
    ) -> Result<Self, Fault> {
        let mut wanted = extras;
        wanted.set(SUBGROUP_FEATURES, features.subgroups.is_some());
        wanted.set(wgpu::Features::SHADER_F16, features.f16);
        wanted.set(wgpu::Features::EXPERIMENTAL_COOPERATIVE_MATRIX, !features.matrices.is_empty());
        let required_limits = wgpu::Limits {
            max_storage_buffer_binding_size: limits.binding,
            max_buffer_size: limits.allocation,
            max_storage_buffers_per_shader_stage: features.max_storage_buffers,
            max_buffers_and_acceleration_structures_per_shader_stage: features.max_storage_buffers + 1,
            max_compute_workgroup_storage_size: features.shared_bytes,
            max_compute_invocations_per_workgroup: features.max_invocations,
            max_compute_workgroup_size_x: features.max_invocations,
            max_compute_workgroups_per_dimension: features.max_workgroups,
            ..wgpu::Limits::default()
        };
        let descriptor = wgpu::DeviceDescriptor {
            required_features: wanted & adapter.features(),
            required_limits: required_limits.or_worse_values_from(&adapter.limits()),
            // SAFETY: the one experimental feature asked for is cooperative matrices, which only this project's own
            // shaders use.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::Manual { suballocated_device_memory_block_size: BLOCK_BYTES..BLOCK_BYTES },
            ..wgpu::DeviceDescriptor::default()
        };
        let (device, queue) = native::open(adapter, &descriptor)?;

        let failure = Arc::<OnceLock<Fault>>::default();
        let (on_loss, on_error) = (failure.clone(), failure.clone());
        device.set_device_lost_callback(move |reason, why| {
            on_loss.get_or_init(|| Fault::Lost(if why.is_empty() { format!("{reason:?}") } else { why }));
        });
        // Without a handler, wgpu panics on an error that no scope catches.
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| fault(error));
        }));
        Ok(Self { device, queue, limits, ledger: Ledger::new(info), failure, sabotage: sabotage.clone() })
    }

    /// Makes calls to wgpu, whose errors come by side channels, and fails if any of them did.
    pub(crate) fn attempt<T>(&self, calls: impl FnOnce() -> Result<T, Fault>) -> Result<T, Fault> {
        self.check()?;
        // Scopes belong to the thread. Running out of memory comes last, and so is reported first: what follows it
        // are complaints about the object that could not be made.
        let filters = [wgpu::ErrorFilter::Validation, wgpu::ErrorFilter::Internal, wgpu::ErrorFilter::OutOfMemory];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let calls = || self.sabotage.before_calls(&self.device).and_then(|()| calls());
        let outcome = catch_unwind(AssertUnwindSafe(calls)).unwrap_or_else(|panic| Err(Fault::from_panic(&*panic)));
        let errors = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
        let error = errors.reduce(Option::or).flatten();
        self.check()?;
        error.map_or(outcome, |error| Err(fault(error)))
    }

    /// Fails if the device has.
    pub(crate) fn check(&self) -> Result<(), Fault> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }

    /// Fails every later call.
    pub(crate) fn lose(&self, why: String) {
        self.failure.get_or_init(|| Fault::Lost(why));
    }

    /// A command buffer of what `encode` encodes.
    pub(crate) fn encode(&self, encode: impl FnOnce(&mut wgpu::CommandEncoder)) -> Result<wgpu::CommandBuffer, Fault> {
        self.attempt(|| {
            let mut encoder = self.device.create_command_encoder(&wgpu::CommandEncoderDescriptor::default());
            encode(&mut encoder);
            Ok(encoder.finish())
        })
    }

    /// Submits `commands`, and gives wgpu's number for the submission.
    pub(crate) fn submit(&self, commands: wgpu::CommandBuffer) -> Result<u64, Fault> {
        self.attempt(|| {
            // Only wgpu's core gives the number in the form that `poll` needs.
            let core = self.queue.as_core().zip(commands.as_core());
            let submission = core.and_then(|(queue, commands)| queue.submit(&[commands]));
            submission.ok_or_else(|| Fault::Lost("it takes no more work".to_owned()))
        })
    }

    /// Sleeps until `submission` is complete, or the device has failed.
    pub(crate) fn wait(&self, submission: u64) -> Result<(), Fault> {
        self.poll(&wgpu::wgt::PollType::Wait { submission_index: Some(submission), timeout: None })
    }

    /// Lets wgpu notice completed work and call the callbacks that are due.
    pub(crate) fn poll(&self, how: &wgpu::wgt::PollType<u64>) -> Result<(), Fault> {
        // `wgpu::Device::poll` panics when the device is lost; its core returns the error.
        let core = self.device.as_core().ok_or_else(|| Fault::Invalid("the device is not native".to_owned()))?;
        // Polling a lost device destroys its buffers, which would wait for the guards that hold them.
        self.check()?;
        // No wait has a time limit. wgpu reports a timeout when the driver's wait ends short of the submission, as it
        // may on a lost device, so trying again would spin for ever.
        if let Err(error) = core.poll(how.clone()) {
            self.lose(error.to_string());
        }
        self.check()
    }
}

fn fault(error: wgpu::Error) -> Fault {
    match error {
        wgpu::Error::OutOfMemory { .. } => Fault::OutOfMemory,
        wgpu::Error::Validation { description, .. } | wgpu::Error::Internal { description, .. } => {
            Fault::Failed(description.trim().to_owned())
        }
    }
}
