//! The Khronos validation layer, whose messages become faults.

use std::ffi::{CStr, c_void};

use ash::{Entry, ext, vk};
use parking_lot::Mutex;
use raddle_backend::Fault;

use crate::instance::{Instance, fault};

pub(crate) const LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

const VARIABLE: &str = "RADDLE_VULKAN_VALIDATION";

/// Messages that are known, and not this crate's to fix.
const IGNORED: &[&CStr] = &[
    // naga gives arrays an `ArrayStride` in every address space, but SPIR-V allows an explicit layout only in
    // buffers. Drivers ignore it elsewhere. This can go when naga keeps separate types for workgroup and local arrays.
    c"VUID-StandaloneSpirv-None-10684",
];

/// Recent layers (1.4.313 to 1.4.341) find no access to a buffer that only cooperative matrices touch, and then report
/// its binding as a hazard of an image's layout transition, whatever the barriers. This backend has no images.
const FALSE_HAZARD: &str = "layout transition";

/// One mistake tends to be reported for every command that follows it.
const MOST_MESSAGES: usize = 8;

/// Whether the layer checks every call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Validation {
    Off,
    On,
}

impl Validation {
    pub(crate) fn from_environment() -> Self {
        if std::env::var_os(VARIABLE).is_some_and(|value| !value.is_empty() && value != "0") {
            Self::On
        } else {
            Self::Off
        }
    }
}

pub(crate) fn missing_layer() -> Fault {
    Fault::Failed(format!(
        "the Khronos validation layer is not installed: install it (vulkan-validationlayers on Debian and Ubuntu), or \
         unset {VARIABLE}"
    ))
}

/// The instance extensions that the layer brings.
pub(crate) fn layer_extensions(entry: &Entry) -> Result<Vec<vk::ExtensionProperties>, Fault> {
    // SAFETY: it has no preconditions.
    match unsafe { entry.enumerate_instance_extension_properties(Some(LAYER)) } {
        Err(vk::Result::ERROR_LAYER_NOT_PRESENT) => Err(missing_layer()),
        outcome => outcome.map_err(fault("vkEnumerateInstanceExtensionProperties")),
    }
}

/// Without this, recent layers leave shaders out of synchronization validation.
pub(crate) fn shader_accesses_setting() -> vk::LayerSettingEXT<'static> {
    let setting = vk::LayerSettingEXT::default().layer_name(LAYER).setting_name(c"syncval_shader_accesses_heuristic");
    let on: &'static vk::Bool32 = &vk::TRUE;
    vk::LayerSettingEXT {
        ty: vk::LayerSettingTypeEXT::BOOL32,
        value_count: 1,
        p_values: std::ptr::from_ref(on).cast(),
        ..setting
    }
}

/// The layer's warnings and errors about one instance.
#[derive(Default)]
pub(crate) struct Log(Mutex<Vec<String>>);

impl Log {
    /// Describes a messenger that writes to this log, which must stay where it is for as long as that lives.
    pub(crate) fn listener(&self) -> vk::DebugUtilsMessengerCreateInfoEXT<'static> {
        type Severity = vk::DebugUtilsMessageSeverityFlagsEXT;
        type Topic = vk::DebugUtilsMessageTypeFlagsEXT;
        // General messages are the loader's, about drivers for hardware that the machine does not have.
        vk::DebugUtilsMessengerCreateInfoEXT::default()
            .message_severity(Severity::WARNING | Severity::ERROR)
            .message_type(Topic::VALIDATION | Topic::PERFORMANCE)
            .pfn_user_callback(Some(note))
            .user_data(std::ptr::from_ref(self).cast_mut().cast())
    }

    /// Fails if the layer has ever said anything.
    pub(crate) fn check(&self) -> Result<(), Fault> {
        let messages = self.0.lock();
        if messages.is_empty() {
            return Ok(());
        }
        Err(Fault::Failed(format!("the Vulkan validation layer says:\n{}", messages.join("\n"))))
    }

    pub(crate) fn take(&self) -> Vec<String> {
        std::mem::take(&mut self.0.lock())
    }

    /// After teardown there is no call left to fail, and an earlier fault may have been dropped or mistaken for an
    /// expected one. Only someone who asked for validation can get this panic.
    pub(crate) fn insist_on_silence(&self) {
        if let Err(fault) = self.check()
            && !std::thread::panicking()
        {
            panic!("{fault}");
        }
    }
}

unsafe extern "system" fn note(
    _severity: vk::DebugUtilsMessageSeverityFlagsEXT,
    _topic: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    log: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes valid data, and the pointer that `Log::listener` gave it.
    let (id, text, log) =
        unsafe { ((*data).message_id_name_as_c_str(), (*data).message_as_c_str(), &*log.cast::<Log>()) };
    let (id, text) = (id.unwrap_or_default(), text.unwrap_or_default().to_string_lossy());
    let mut messages = log.0.lock();
    if !IGNORED.contains(&id) && !text.contains(FALSE_HAZARD) && messages.len() < MOST_MESSAGES {
        messages.push(format!("{}: {text}", id.to_string_lossy()));
    }
    vk::FALSE
}

/// What carries the layer's messages to an instance's log.
pub(crate) struct Messenger {
    api: ext::debug_utils::Instance,
    raw: vk::DebugUtilsMessengerEXT,
}

impl Messenger {
    pub(crate) fn new(instance: &Instance) -> Result<Self, Fault> {
        let api = ext::debug_utils::Instance::new(instance.entry, &instance.raw);
        let listener = instance.log.listener();
        // SAFETY: the extension is enabled, and the instance destroys the messenger before it frees the log.
        let create = || unsafe { api.create_debug_utils_messenger(&listener, None) };
        Ok(Self { raw: instance.call("vkCreateDebugUtilsMessengerEXT", create)?, api })
    }

    /// # Safety
    /// The instance is alive, and no other thread is using it.
    pub(crate) unsafe fn destroy(self) {
        // SAFETY: the caller's promise.
        unsafe { self.api.destroy_debug_utils_messenger(self.raw, None) };
    }
}
