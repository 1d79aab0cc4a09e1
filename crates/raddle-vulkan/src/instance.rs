//! The loader and the instance, and the way in which calls to the driver fail.

use std::ffi::CStr;
use std::sync::LazyLock;

use ash::prelude::VkResult;
use ash::{Entry, ext, khr, vk};
use raddle_backend::Fault;
use raddle_gpu::Unavailable;

use crate::testing::Sabotage;
use crate::validation::{self, Log, Messenger, Validation};

/// The newest version whose core is used. Devices need only [`OLDEST_VERSION`].
pub(crate) const NEWEST_VERSION: u32 = vk::API_VERSION_1_3;

/// The version that brought timeline semaphores.
pub(crate) const OLDEST_VERSION: u32 = vk::API_VERSION_1_2;

/// It is never unloaded, since drivers leave threads and exit handlers behind.
static LOADER: LazyLock<Result<Entry, Unavailable>> = LazyLock::new(|| {
    // SAFETY: the library under this name is the system's Vulkan loader, and outlives every use of it.
    unsafe { Entry::load() }.map_err(|error| Unavailable::NoLoader(error.to_string()))
});

pub(crate) struct Instance {
    pub(crate) entry: &'static Entry,
    pub(crate) raw: ash::Instance,
    pub(crate) log: Box<Log>,
    pub(crate) sabotage: Sabotage,
    messenger: Option<Messenger>,
}

impl Instance {
    pub(crate) fn new(validation: Validation) -> Result<Self, Unavailable> {
        let entry = LOADER.as_ref().map_err(Clone::clone)?;
        // SAFETY: it has no preconditions.
        let version = unsafe { entry.try_enumerate_instance_version() }.map_err(fault("vkEnumerateInstanceVersion"))?;
        if version.is_none_or(|version| version < OLDEST_VERSION) {
            return Err(Unavailable::NoLoader("it is older than Vulkan 1.2".to_owned()));
        }
        // SAFETY: it has no preconditions.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) };
        let offered = offered.map_err(fault("vkEnumerateInstanceExtensionProperties"))?;

        let application = vk::ApplicationInfo::default().engine_name(c"Raddle").api_version(NEWEST_VERSION);
        let mut info = vk::InstanceCreateInfo::default().application_info(&application);
        let mut extensions = Vec::new();
        if lists(&offered, khr::portability_enumeration::NAME) {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            info = info.flags(vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR);
        }
        let log = Box::<Log>::default();
        let layers = [validation::LAYER.as_ptr()];
        let checks = [vk::ValidationFeatureEnableEXT::SYNCHRONIZATION_VALIDATION];
        let mut checks = vk::ValidationFeaturesEXT::default().enabled_validation_features(&checks);
        let settings = [validation::shader_accesses_setting()];
        let mut settings = vk::LayerSettingsCreateInfoEXT::default().settings(&settings);
        // A messenger in this chain hears what the layer says while the instance is created and destroyed.
        let mut listener = log.listener();
        if validation == Validation::On {
            extensions.extend([ext::debug_utils::NAME.as_ptr(), ext::validation_features::NAME.as_ptr()]);
            info = info.enabled_layer_names(&layers).push_next(&mut checks).push_next(&mut listener);
            if lists(&validation::layer_extensions(entry)?, ext::layer_settings::NAME) {
                // The layer reads this without its extension being enabled, which an older loader would refuse.
                info = info.push_next(&mut settings);
            }
        }
        // SAFETY: all that `info` points to is alive, and the log outlives the instance.
        let raw = match unsafe { entry.create_instance(&info.enabled_extension_names(&extensions), None) } {
            Ok(raw) => raw,
            Err(vk::Result::ERROR_INCOMPATIBLE_DRIVER) => return Err(raddle_gpu::diagnose()),
            Err(error) => return Err(fault("vkCreateInstance")(error).into()),
        };
        let mut instance = Self { entry, raw, log, sabotage: Sabotage::default(), messenger: None };
        if validation == Validation::On {
            instance.messenger = Some(Messenger::new(&instance)?);
        }
        Ok(instance)
    }

    pub(crate) fn is_validated(&self) -> bool {
        self.messenger.is_some()
    }

    /// Makes a call to the driver that may fail.
    pub(crate) fn call<T>(&self, name: &'static str, call: impl FnOnce() -> VkResult<T>) -> Result<T, Fault> {
        self.sabotage.before_call().and_then(|()| call()).map_err(fault(name))
    }
}

impl Drop for Instance {
    fn drop(&mut self) {
        // SAFETY: every device keeps its instance alive, so none is left, and the messenger is this instance's.
        unsafe {
            if let Some(messenger) = self.messenger.take() {
                messenger.destroy();
            }
            self.raw.destroy_instance(None);
        }
        self.log.insist_on_silence();
    }
}

/// Turns the error code of the call `name` into a fault.
pub(crate) fn fault(name: &'static str) -> impl Fn(vk::Result) -> Fault {
    move |error| match error {
        vk::Result::ERROR_OUT_OF_HOST_MEMORY
        | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY
        | vk::Result::ERROR_MEMORY_MAP_FAILED
        | vk::Result::ERROR_TOO_MANY_OBJECTS => Fault::OutOfMemory,
        vk::Result::ERROR_DEVICE_LOST => {
            Fault::Lost(format!("{name} says so; if the driver timed out, try a smaller micro-batch"))
        }
        _ => Fault::Failed(format!("{name} failed with {error:?}")),
    }
}

/// Whether `extensions` has the one called `name`.
pub(crate) fn lists(extensions: &[vk::ExtensionProperties], name: &CStr) -> bool {
    extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name))
}
