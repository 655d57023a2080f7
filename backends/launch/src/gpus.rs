//! The machine's GPUs, as NVML reports them.

use std::sync::LazyLock;
use std::{env, fmt};

use cuda_toolkit::Version;
use nix::unistd::Pid;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use crate::{ExclusiveMode, ProcessTag};

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);
static DEVICES: LazyLock<Result<Vec<(Gpu, Device<'static>)>, GpuError>> = LazyLock::new(discover);

/// Why there is no such card.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GpuError {
    /// NVML could not be loaded.
    #[error("no NVIDIA driver was found")]
    NoDriver,
    /// NVML is there, but does not work.
    #[error("the NVIDIA driver does not answer: {0}")]
    Driver(String),
    /// The user named a card that is not among the visible ones.
    #[error("`{name}` does not name one visible GPU\n(hint: {visible})")]
    Unknown {
        /// What the user typed.
        name: String,
        /// What they could have typed.
        visible: String,
    },
}

/// One GPU, or one MIG slice of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// The number that `nvidia-smi` shows. Only for people: it can change at a reboot.
    pub index: u32,
    /// What identifies the card, in locks and records.
    pub uuid: String,
    /// The model.
    pub name: String,
    /// The bytes that programs can have, where the driver tells.
    pub memory: Option<u64>,
    /// The compute capability, where the driver tells.
    #[serde(default)]
    pub capability: Option<Version>,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.index)
    }
}

impl Gpu {
    fn device(&self) -> Result<&'static Device<'static>, NvmlError> {
        let mut devices = DEVICES.iter().flatten();
        let found = devices.find(|(card, _)| card.uuid == self.uuid);
        found.map(|(_, device)| device).ok_or(NvmlError::NotFound)
    }

    /// The bytes in use now, by anyone.
    pub(crate) fn used(&self) -> Result<u64, NvmlError> {
        match self.memory {
            Some(_) => Ok(self.device()?.memory_info()?.used),
            None => Ok(0),
        }
    }

    /// The bytes that each marked process holds. Empty where the driver does not tell.
    pub(crate) fn holders(&self) -> Vec<(ProcessTag, u64)> {
        let processes = self.device().and_then(Device::running_compute_processes);
        let holders = processes.into_iter().flatten().filter_map(|process| {
            let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else {
                return None;
            };
            Some((
                ProcessTag::of(Pid::from_raw(process.pid.cast_signed()))?,
                bytes,
            ))
        });
        holders.collect()
    }

    /// Whether the card takes one process at a time and, if so, whether one has it now. Under the
    /// Multi-Process Service that process is a server, through which any number of jobs share it.
    pub(crate) fn exclusive(&self) -> Option<ExclusiveMode> {
        let device = self.device().ok()?;
        if device.compute_mode().ok()? != ComputeMode::ExclusiveProcess {
            return None;
        }
        let processes = device.running_compute_processes().unwrap_or_default();
        let is_mps_server = |pid| {
            let name = device.nvml().sys_process_name(pid, 256);
            name.is_ok_and(|name| name.contains("nvidia-cuda-mps"))
        };
        match processes.first() {
            None => Some(ExclusiveMode::Free),
            Some(process) if is_mps_server(process.pid) => None,
            Some(_) => Some(ExclusiveMode::Taken),
        }
    }

    /// The bytes that the processes of one job hold now.
    pub fn used_by(&self, job: ProcessTag) -> u64 {
        held_by(&self.holders(), job)
    }
}

pub(crate) fn held_by(holders: &[(ProcessTag, u64)], job: ProcessTag) -> u64 {
    holders
        .iter()
        .filter(|(mark, _)| *mark == job)
        .map(|(_, bytes)| bytes)
        .sum()
}

fn discover() -> Result<Vec<(Gpu, Device<'static>)>, GpuError> {
    let failed = |error: &NvmlError| match error {
        NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded => GpuError::NoDriver,
        other => GpuError::Driver(other.to_string()),
    };
    let nvml = NVML.as_ref().map_err(failed)?;
    let mut found = Vec::new();
    for index in 0..nvml.device_count().map_err(|error| failed(&error))? {
        // One card that has fallen off the bus must not take the others with it.
        match nvml
            .device_by_index(index)
            .and_then(|device| offered(index, device))
        {
            Ok(cards) => found.extend(cards),
            Err(error) => tracing::warn!("GPU {index} is left out: {error}"),
        }
    }
    Ok(found)
}

/// The card itself or, if it is divided, its slices.
fn offered(index: u32, device: Device<'_>) -> Result<Vec<(Gpu, Device<'_>)>, NvmlError> {
    if matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)) {
        tracing::warn!("GPU {index} is left out: its compute mode is Prohibited");
        return Ok(Vec::new());
    }
    let capability = device.cuda_compute_capability().ok();
    let capability = capability.map(|found| Version::new(found.major, found.minor));
    let devices = if is_divided(&device) {
        (0..device.mig_device_count()?)
            .flat_map(|i| device.mig_device_by_index(i))
            .collect()
    } else {
        vec![device]
    };
    let cards = devices.into_iter().map(|device| {
        let card = Gpu {
            index,
            uuid: device.uuid()?,
            name: device.name().unwrap_or_default(),
            // The total would count what the driver keeps for itself.
            memory: device
                .memory_info()
                .ok()
                .map(|memory| memory.free + memory.used),
            capability,
        };
        Ok((card, device))
    });
    cards.collect()
}

fn is_divided(device: &Device<'_>) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current != 0)
}

/// The cards' numbers for `CUDA_VISIBLE_DEVICES`, under `CUDA_DEVICE_ORDER=PCI_BUS_ID`. `None` if
/// CUDA might number the machine's cards otherwise than NVML: where one is divided or does not
/// answer, or where NVML's order is not that of the bus.
pub fn cuda_ordinals(cards: &[Gpu]) -> Option<Vec<u32>> {
    let nvml = NVML.as_ref().ok()?;
    let mut addresses = Vec::new();
    for index in 0..nvml.device_count().ok()? {
        let device = nvml.device_by_index(index).ok()?;
        if is_divided(&device) || matches!(device.memory_info(), Err(NvmlError::GpuLost)) {
            return None;
        }
        if let Ok(pci) = device.pci_info() {
            addresses.push((pci.domain, pci.bus, pci.device));
        }
    }
    if !addresses.is_sorted() {
        return None;
    }
    let ordinal = |card: &Gpu| {
        let uuid = nvml.device_by_index(card.index).ok()?.uuid().ok()?;
        (uuid == card.uuid).then_some(card.index)
    };
    cards.iter().map(ordinal).collect()
}

/// Every card of this machine, hidden ones included.
fn all_gpus() -> Result<Vec<Gpu>, GpuError> {
    let devices = DEVICES.as_ref().map_err(Clone::clone)?;
    Ok(devices.iter().map(|(card, _)| card.clone()).collect())
}

/// The cards that an inherited `CUDA_VISIBLE_DEVICES` leaves to us.
pub fn visible_gpus() -> Result<Vec<Gpu>, GpuError> {
    let cards = all_gpus()?;
    Ok(match env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(list) => restrict(&cards, &list.to_string_lossy()),
        None => cards,
    })
}

/// Reads the list as CUDA does: a bad entry hides itself and all that follow.
fn restrict(cards: &[Gpu], list: &str) -> Vec<Gpu> {
    distinct(list.split(',').map_while(|name| named(cards, name)))
}

/// The cards among `visible` that the user names, by number or by the start of their UUID.
pub fn find_gpus(visible: &[Gpu], names: &[String]) -> Result<Vec<Gpu>, GpuError> {
    let find = |name: &String| {
        named(visible, name).ok_or_else(|| GpuError::Unknown {
            name: name.clone(),
            visible: choices(visible),
        })
    };
    Ok(distinct(
        names.iter().map(find).collect::<Result<Vec<_>, _>>()?,
    ))
}

fn choices(visible: &[Gpu]) -> String {
    let numbers: Vec<_> = visible.iter().map(|card| card.index.to_string()).collect();
    let under = env::var("CUDA_VISIBLE_DEVICES")
        .map(|list| format!(" with CUDA_VISIBLE_DEVICES={list}"))
        .unwrap_or_default();
    match numbers.is_empty() {
        true => format!("no GPU is visible{under}"),
        false => format!(
            "by nvidia-smi's numbers, the GPUs visible{under} are {}",
            numbers.join(", ")
        ),
    }
}

/// A number stands for all slices of a divided card; the start of a UUID must be unambiguous.
fn named<'a>(cards: &'a [Gpu], name: &str) -> Option<Vec<&'a Gpu>> {
    let name = name.trim();
    if let Ok(index) = name.parse::<u32>() {
        let found: Vec<_> = cards.iter().filter(|card| card.index == index).collect();
        return (!found.is_empty()).then_some(found);
    }
    let found: Vec<_> = cards
        .iter()
        .filter(|card| card.uuid.starts_with(name))
        .collect();
    (!name.is_empty() && found.len() == 1).then_some(found)
}

fn distinct<'a>(groups: impl IntoIterator<Item = Vec<&'a Gpu>>) -> Vec<Gpu> {
    let mut cards = Vec::new();
    for card in groups.into_iter().flatten() {
        if !cards.contains(card) {
            cards.push(card.clone());
        }
    }
    cards
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inherited_list_is_read_as_cuda_reads_it() {
        let cards: Vec<_> = (0..)
            .zip(["GPU-aa", "GPU-ab", "GPU-c"])
            .map(|(index, uuid)| Gpu {
                index,
                uuid: uuid.into(),
                name: "card".into(),
                memory: None,
                capability: None,
            })
            .collect();
        for (list, expected) in [
            ("", &[][..]),
            ("-1", &[]),
            ("2,0", &[2, 0]),
            ("0, 1", &[0, 1]),
            ("1,7,0", &[1]),
            ("GPU-c,GPU-ab", &[2, 1]),
            ("GPU-a", &[]),
        ] {
            let found: Vec<_> = restrict(&cards, list)
                .iter()
                .map(|card| card.index)
                .collect();
            assert_eq!(found, expected, "CUDA_VISIBLE_DEVICES={list}");
        }
    }
}
