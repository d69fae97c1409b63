//! Asks RADV to compile a shader. wgpu cannot open a chip that is not there, so this is plain Vulkan.

use std::collections::BTreeMap;

use ash::{khr::pipeline_executable_properties as properties, vk};
use coracle::ShaderListing;
use coracle_tests::harness::Outcome;
use naga::{
    back::spv,
    proc::{BoundsCheckPolicies, BoundsCheckPolicy},
    valid,
};

/// Its Vulkan objects last until the process ends.
pub struct Compiler {
    pub has_matrix_units: bool,
    /// The width of subgroups.
    lanes: u32,
    device: ash::Device,
    properties: properties::Device,
    _entry: ash::Entry,
}

pub struct Compiled {
    pub statistics: BTreeMap<String, u64>,
    pub assembly: String,
}

/// With the checks that wgpu adds for us on a driver that keeps buffer accesses in bounds by itself.
fn spirv(shader: &ShaderListing) -> Outcome<Vec<u32>> {
    let source = &shader.source;
    let module = naga::front::wgsl::parse_str(source).map_err(|it| it.emit_to_string(source))?;
    let info = valid::Validator::new(valid::ValidationFlags::all(), valid::Capabilities::all())
        .validate(&module)?;
    let options = spv::Options {
        lang_version: (1, 6),
        force_loop_bounding: false,
        emit_int_div_checks: false,
        zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
        bounds_check_policies: BoundsCheckPolicies {
            index: if shader.checks_bounds {
                BoundsCheckPolicy::Restrict
            } else {
                BoundsCheckPolicy::Unchecked
            },
            ..Default::default()
        },
        ..Default::default()
    };
    Ok(spv::write_vec(&module, &info, &options, None)?)
}

impl Compiler {
    pub fn open(lanes: usize) -> Outcome<Self> {
        // SAFETY: every structure outlives the call that it is passed to, and the loader is kept.
        unsafe {
            let entry = ash::Entry::load()?;
            let application = vk::ApplicationInfo::default().api_version(vk::API_VERSION_1_3);
            let instance = entry.create_instance(
                &vk::InstanceCreateInfo::default().application_info(&application),
                None,
            )?;
            let chip =
                *instance.enumerate_physical_devices()?.first().ok_or("RADV offers no chip")?;
            let queues = [vk::DeviceQueueCreateInfo::default().queue_priorities(&[1.0])];
            let mut extensions =
                vec![properties::NAME.as_ptr(), ash::ext::robustness2::NAME.as_ptr()];
            let offered = instance.enumerate_device_extension_properties(chip)?;
            let matrices = ash::khr::cooperative_matrix::NAME;
            let has_matrix_units =
                offered.iter().any(|it| it.extension_name_as_c_str() == Ok(matrices));
            extensions.extend(has_matrix_units.then_some(matrices.as_ptr()));
            let features = vk::PhysicalDeviceFeatures::default().robust_buffer_access(true);
            let mut robust =
                vk::PhysicalDeviceRobustness2FeaturesEXT::default().robust_buffer_access2(true);
            let mut reports = vk::PhysicalDevicePipelineExecutablePropertiesFeaturesKHR::default()
                .pipeline_executable_info(true);
            let settings = vk::DeviceCreateInfo::default()
                .queue_create_infos(&queues)
                .enabled_extension_names(&extensions)
                .enabled_features(&features)
                .push_next(&mut robust)
                .push_next(&mut reports);
            let device = instance.create_device(chip, &settings, None)?;
            Ok(Self {
                has_matrix_units,
                lanes: lanes as u32,
                properties: properties::Device::new(&instance, &device),
                device,
                _entry: entry,
            })
        }
    }

    fn pipeline(&self, shader: &ShaderListing) -> Outcome<vk::Pipeline> {
        let binding = |number| {
            let kind = if number == 0 {
                vk::DescriptorType::UNIFORM_BUFFER_DYNAMIC
            } else {
                vk::DescriptorType::STORAGE_BUFFER
            };
            vk::DescriptorSetLayoutBinding::default()
                .binding(number)
                .descriptor_type(kind)
                .descriptor_count(1)
                .stage_flags(vk::ShaderStageFlags::COMPUTE)
        };
        let bindings: Vec<_> = (0..=shader.storage_bindings as u32).map(binding).collect();
        let (code, device) = (spirv(shader)?, &self.device);
        // SAFETY: naga has validated the module, and the layout is the one that it declares.
        unsafe {
            let sets = [device.create_descriptor_set_layout(
                &vk::DescriptorSetLayoutCreateInfo::default().bindings(&bindings),
                None,
            )?];
            let layout = device.create_pipeline_layout(
                &vk::PipelineLayoutCreateInfo::default().set_layouts(&sets),
                None,
            )?;
            let module = device
                .create_shader_module(&vk::ShaderModuleCreateInfo::default().code(&code), None)?;
            let mut width = vk::PipelineShaderStageRequiredSubgroupSizeCreateInfo::default()
                .required_subgroup_size(self.lanes);
            let stage = vk::PipelineShaderStageCreateInfo::default()
                .stage(vk::ShaderStageFlags::COMPUTE)
                .module(module)
                .name(c"main")
                .push_next(&mut width);
            let flags = vk::PipelineCreateFlags::CAPTURE_STATISTICS_KHR
                | vk::PipelineCreateFlags::CAPTURE_INTERNAL_REPRESENTATIONS_KHR;
            let settings =
                vk::ComputePipelineCreateInfo::default().flags(flags).stage(stage).layout(layout);
            Ok(device
                .create_compute_pipelines(vk::PipelineCache::null(), &[settings], None)
                .map_err(|it| it.1)?[0])
        }
    }

    pub fn compile(&self, shader: &ShaderListing) -> Outcome<Compiled> {
        let executable = vk::PipelineExecutableInfoKHR::default().pipeline(self.pipeline(shader)?);
        let (mut statistics, mut text) = (BTreeMap::new(), Vec::<u8>::new());
        // SAFETY: RADV's statistics are all u64, and `text` has the size that it asked for.
        unsafe {
            for statistic in self.properties.get_pipeline_executable_statistics(&executable)? {
                statistics.insert(
                    statistic.name_as_c_str()?.to_string_lossy().into_owned(),
                    statistic.value.u64,
                );
            }
            let mut forms =
                self.properties.get_pipeline_executable_internal_representations(&executable)?;
            for form in forms.iter_mut().filter(|it| it.name_as_c_str() == Ok(c"Assembly")) {
                text.resize(form.data_size, 0);
                form.p_data = text.as_mut_ptr().cast();
            }
            let fill = self.properties.fp().get_pipeline_executable_internal_representations_khr;
            fill(self.device.handle(), &executable, &mut (forms.len() as u32), forms.as_mut_ptr())
                .result()?;
        }
        Ok(Compiled { statistics, assembly: String::from_utf8_lossy(&text).into() })
    }
}
