//! From adapters to the physical GPUs that this process may use.

use wgpu::{Adapter, AdapterInfo, Backend, DeviceType};

use crate::executor::allotment::{Card, Job};

/// Each card once, and then the software adapters, which no scheduler hands out.
pub(super) fn usable(adapters: Vec<Adapter>) -> Vec<Adapter> {
    let (software, hardware): (Vec<_>, Vec<_>) =
        adapters.into_iter().partition(|it| it.get_info().device_type == DeviceType::Cpu);
    let infos: Vec<_> = hardware.iter().map(Adapter::get_info).collect();
    let places = distinct(&infos);
    let card = |&at: &usize| {
        let (vendor, bus) = (infos[at].vendor, infos[at].device_pci_bus_id.clone());
        Card { vendor, bus, uuid: uuid(&hardware[at]).unwrap_or_default() }
    };
    let visible = Job::from_env().visible(&places.iter().map(card).collect::<Vec<_>>());
    visible.into_iter().map(|at| hardware[places[at]].clone()).chain(software).collect()
}

/// The places of those that are no earlier one's card, seen through another back end or driver.
fn distinct(infos: &[AdapterInfo]) -> Vec<usize> {
    // Each card, with the ways in which it was seen. DX12 gives all cards of a model one address.
    let mut cards: Vec<Vec<usize>> = Vec::new();
    for (at, new) in infos.iter().enumerate() {
        let is_same = |seen: &&mut Vec<usize>| {
            let first = &infos[seen[0]];
            let bus = &new.device_pci_bus_id;
            let is_same_card = match first.backend == new.backend {
                true => {
                    new.backend == Backend::Vulkan
                        && !bus.is_empty()
                        && *bus == first.device_pci_bus_id
                }
                false => seen.iter().all(|&it| infos[it].backend != new.backend),
            };
            is_same_card && (first.vendor, first.device) == (new.vendor, new.device)
        };
        match cards.iter_mut().find(is_same) {
            Some(seen) => seen.push(at),
            None => cards.push(vec![at]),
        }
    }
    cards.into_iter().map(|seen| seen[0]).collect()
}

#[cfg(target_vendor = "apple")]
fn uuid(_: &Adapter) -> Option<String> {
    None
}

/// On NVIDIA's cards it is the one that CUDA has.
#[cfg(not(target_vendor = "apple"))]
fn uuid(adapter: &Adapter) -> Option<String> {
    use ash::vk;

    // SAFETY: the adapter is only asked, and nothing of it is destroyed.
    let adapter = unsafe { adapter.as_hal::<wgpu::hal::api::Vulkan>() }?;
    let (shared, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    let version = adapter.physical_device_capabilities().properties().api_version;
    if version.min(shared.instance_api_version()) < vk::API_VERSION_1_1 {
        return None;
    }
    let mut ids = vk::PhysicalDeviceIDProperties::default();
    let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut ids);
    // SAFETY: the device belongs to this instance, and both have Vulkan 1.1.
    unsafe { shared.raw_instance().get_physical_device_properties2(device, &mut query) };
    Some(format!("{:032x}", u128::from_be_bytes(ids.device_uuid)))
}

#[cfg(test)]
mod tests {
    use wgpu::{
        AdapterInfo,
        Backend::{self, Dx12, Vulkan},
        DeviceType,
    };

    fn distinct(seen: &[(Backend, &str, u32, &str)]) -> Vec<usize> {
        let info = |&(backend, driver, device, bus): &(Backend, &str, u32, &str)| AdapterInfo {
            device,
            driver: driver.into(),
            device_pci_bus_id: bus.into(),
            ..AdapterInfo::new(DeviceType::DiscreteGpu, backend)
        };
        super::distinct(&seen.iter().map(info).collect::<Vec<_>>())
    }

    #[test]
    fn a_card_is_listed_once() {
        let twins = [
            (Vulkan, "a", 1, "1"),
            (Vulkan, "a", 1, "2"),
            (Dx12, "b", 1, "1"),
            (Dx12, "b", 1, "1"),
        ];
        assert_eq!(distinct(&twins), [0, 1]);
        assert_eq!(distinct(&twins[2..]), [0, 1]);
        assert_eq!(
            distinct(&[(Vulkan, "a", 1, ""), (Dx12, "b", 2, ""), (Dx12, "b", 1, "")]),
            [0, 1]
        );
        let two_drivers = [(Vulkan, "a", 1, "1"), (Vulkan, "b", 1, "2"), (Vulkan, "b", 1, "1")];
        assert_eq!(distinct(&two_drivers), [0, 1]);
        assert_eq!(distinct(&[twins[0], twins[1], twins[0], twins[1]]), [0, 1]);
        assert_eq!(distinct(&[(Vulkan, "a", 1, ""), (Vulkan, "a", 1, "")]), [0, 1]);
    }
}
