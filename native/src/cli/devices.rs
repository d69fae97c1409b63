//! From arguments to open devices, with a model on them.

use std::sync::Arc;

use crate::{SpillFile, Wait, distributed::World, write_atomically};
use anyhow::{Result, anyhow, ensure};
use coracle::{
    ByteSize, Device, DeviceChoice, DeviceKind, ErrorKind, Stats, models::LanguageModel,
};
use serde_json::{Value, json};

use crate::cli::{
    arguments::Placement,
    output::{device_json, memory_json, note, print_result},
    overflow,
};

pub struct Devices<'a> {
    placement: &'a Placement,
    world: &'a World,
    all: Vec<Device>,
    /// That of each block of the model.
    blocks: Vec<Device>,
}

/// For a command that splits nothing.
pub fn on_device(placement: &Placement, command: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
    ensure!(
        placement.device.len() == 1,
        "this command takes one device; generate, chat and finetune take a list"
    );
    on_devices(placement, &World::alone(), |devices| command(devices.first()))
}

/// Opens the devices for a command, and adds to an error the flag that would mend it.
pub fn on_devices<T>(
    placement: &Placement,
    world: &World,
    command: impl FnOnce(&mut Devices<'_>) -> Result<T>,
) -> Result<T> {
    let mut devices = Devices::open(placement, world)?;
    let (device, profile) =
        (devices.first().clone(), placement.profile.as_ref().filter(|_| world.rank() == 0));
    let save_profile = || match (profile, device.finish_profile().wait()) {
        (Some(path), Some(trace)) => write_atomically(path, trace.as_bytes()),
        _ => Ok(()),
    };
    if profile.is_some() {
        // A path that cannot be written should fail before the work, and not after it.
        device.start_profile().wait();
        save_profile()?;
        device.start_profile().wait();
    }
    let (outcome, saved) = (command(&mut devices), save_profile());
    let flag = if device.info().kind == DeviceKind::Cpu { "--host-memory" } else { "--gpu-memory" };
    outcome.and_then(|it| Ok(saved.map(|()| it)?)).map_err(|error| {
        match error.downcast_ref().map(coracle::Error::kind) {
            Some(ErrorKind::Budget { sufficient, .. }) => {
                anyhow!("{error}: pass {flag} {sufficient}")
            }
            Some(ErrorKind::OutOfMemory(_)) => anyhow!("{error} (see {flag})"),
            _ => error,
        }
    })
}

impl<'a> Devices<'a> {
    fn open(placement: &'a Placement, world: &'a World) -> Result<Self> {
        let (choices, budgets) = (&placement.device, &placement.gpu_memory);
        let gpus = choices.iter().filter(|&&it| it != DeviceChoice::Cpu).count();
        ensure!(
            choices.len() == 1
                || !(choices.contains(&DeviceChoice::Auto)
                    || choices[..choices.len() - 1].contains(&DeviceChoice::Cpu)),
            "a list for --device has GPUs, and at its end perhaps the CPU, as in gpu:0,gpu:1,cpu"
        );
        ensure!(
            budgets.len() <= 1 || budgets.len() == gpus,
            "--gpu-memory lists {} sizes; give one, or one for each GPU in --device, with a point for a fraction, as in 1.5g",
            budgets.len()
        );
        let mut devices = Self { placement, world, all: Vec::new(), blocks: Vec::new() };
        for (at, &choice) in choices.iter().enumerate() {
            let budget = budgets.get(at).or(budgets.first()).copied();
            let device = devices.open_one(choice, budget)?;
            let budget = match (budget, device.info().kind) {
                (Some(_), DeviceKind::Cpu) if at == 0 => {
                    "; --gpu-memory has no effect there".into()
                }
                (None, _) | (_, DeviceKind::Cpu) => String::new(),
                (Some(budget), _) => format!(", within {budget}"),
            };
            note(format!("running on {}{budget}", device.info()));
            devices.all.push(device);
        }
        Ok(devices)
    }

    fn open_one(&self, choice: DeviceChoice, budget: Option<ByteSize>) -> Result<Device> {
        #[cfg(feature = "faults")]
        let choice = match (choice, std::env::var_os("CORACLE_AUTO_TAKES_SOFTWARE")) {
            (DeviceChoice::Auto, Some(_)) => DeviceChoice::BestGpu,
            _ => choice,
        };
        let mut options = self.world.options(choice).gpu_memory(budget);
        let usual = crate::default_host_budget().map(|it| it.0 / self.world.local_size() as u64);
        if let Some(total) = self.placement.host_memory.map(|it| it.0).or(usual) {
            let sharers = self.placement.device.len().max(self.all.len() + 1) as u64;
            // Beside its budget, the CPU keeps a quarter as much of what other devices and ranks send it.
            let fifths = if sharers > 1 || self.world.size() > 1 { 4 } else { 5 };
            options =
                options.host_memory(ByteSize((u128::from(total / sharers) * fifths / 5) as u64));
        }
        if let Some(folder) = &self.placement.spill_dir {
            options = options.spill(Arc::new(SpillFile::in_folder(folder)?));
        }
        if self.placement.no_autotune {
            options = options.autotune(false);
        }
        #[cfg(feature = "faults")]
        if std::env::var_os("CORACLE_HARDWARE_KERNELS").is_some() {
            options = options.kernels(coracle::KernelStyle::Hardware);
        }
        let device = Device::open(options).wait()?;
        device.set_matmul_precision(self.placement.precision);
        Ok(device)
    }

    pub fn first(&self) -> &Device {
        &self.all[0]
    }

    /// The CPU, if the flags leave it to a measurement whether that helps a GPU which is too small for the model.
    pub fn helper_for(&self, model: &LanguageModel) -> Result<Option<Device>> {
        let is_open = self.placement.device == [DeviceChoice::Auto] && !self.placement.no_autotune;
        (is_open && overflow::exceeds_budget(model))
            .then(|| self.open_one(DeviceChoice::Cpu, None))
            .transpose()
    }

    /// Takes in the helper, on which this split has some of the model.
    pub fn add_helper(&mut self, cpu: Device, split: &LanguageModel) {
        self.all.push(cpu);
        self.note_layers(split);
    }

    /// Takes in the CPU as the helper for experts that are not resident.
    pub fn add_expert_helper(&mut self, cpu: Device) {
        self.all.push(cpu);
    }

    /// If so, single tokens page nothing, though the first changes what is resident.
    pub fn has_helper(&self) -> bool {
        self.all[self.placement.device.len()..].iter().any(|it| self.layers_on(it) > 0)
    }

    /// Has `split` spread a model over all of them, if there are several.
    pub fn place(
        &mut self,
        model: LanguageModel,
        split: impl FnOnce(&LanguageModel, &[Device]) -> coracle::Result<LanguageModel>,
    ) -> Result<LanguageModel> {
        let model = if self.all.len() > 1 { split(&model, &self.all)? } else { model };
        self.note_layers(&model);
        Ok(model)
    }

    fn note_layers(&mut self, model: &LanguageModel) {
        self.blocks = model.block_devices().into();
        for device in self.all.iter().filter(|_| self.all.len() > 1) {
            let ends = if device == model.device() { ", the embedding and the head" } else { "" };
            note(format!(
                "{device} has {} of {} layers{ends}",
                self.layers_on(device),
                self.blocks.len()
            ));
        }
    }

    fn layers_on(&self, device: &Device) -> usize {
        self.blocks.iter().filter(|&it| it == device).count()
    }

    /// The memory of the first, with the work and the paging of all.
    pub fn stats(&self) -> Stats {
        let mut stats = self.first().stats();
        for other in self.all[1..].iter().map(Device::stats) {
            stats.dispatches += other.dispatches;
            stats.compile_time += other.compile_time;
            stats.tuning_time += other.tuning_time;
            stats.paged_in += other.paged_in;
            stats.paged_out += other.paged_out;
        }
        stats
    }

    pub fn print_result(&self, mut result: Value, uploaded_last_step: u64) -> Result<()> {
        let each = self.all.iter().map(|it| {
            json!({ "device": device_json(it.info()), "memory": memory_json(&it.stats()), "layers": self.layers_on(it) })
        });
        result["devices"] = each.collect();
        print_result(result, self.first(), uploaded_last_step)
    }
}
