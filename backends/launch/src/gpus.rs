//! The machine's GPUs, as NVML reports them.

use std::collections::BTreeMap;
use std::sync::{LazyLock, Mutex, PoisonError, mpsc};
use std::thread::JoinHandle;
use std::time::Duration;
use std::{env, fmt, slice, thread};

use cuda_toolkit::Version;
use diagnostic::Diagnostic;
use nix::unistd::Pid;
use nvml_wrapper::enum_wrappers::device::ComputeMode;
use nvml_wrapper::enums::device::UsedGpuMemory;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, Nvml};
use serde::{Deserialize, Serialize};

use crate::{ExclusiveMode, ProcessTag};

static NVML: LazyLock<Result<Nvml, NvmlError>> = LazyLock::new(Nvml::init);
static DEVICES: LazyLock<Result<Devices, GpuError>> = LazyLock::new(discover_with_timeout);
/// The threads whose queries have timed out, each with the index of its GPU.
static OVERDUE: Mutex<Vec<(u32, JoinHandle<()>)>> = Mutex::new(Vec::new());

/// How long NVML may take to list the GPUs. Without persistence mode it first initializes each one.
const DISCOVERY_TIMEOUT: Duration = Duration::from_secs(60);
/// How long NVML may take to answer for one GPU.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);

/// GPUs with their NVML handles.
type Devices = Vec<(Gpu, Device<'static>)>;

/// Why the GPUs cannot be listed.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GpuError {
    /// NVML could not be loaded.
    #[error("no NVIDIA driver was found")]
    NoDriver,
    /// NVML was loaded, but a call failed or did not return.
    #[error("the NVIDIA driver does not answer: {0}")]
    Driver(String),
}

/// One GPU, or one MIG slice of it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Gpu {
    /// The number that `nvidia-smi` shows. Used only for display, since a reboot can change it.
    pub index: u32,
    /// The identifier used in reservations and records.
    pub uuid: String,
    /// The model name.
    pub name: String,
    /// The bytes available to programs, if the driver reports them.
    pub memory: Option<u64>,
    /// The compute capability, if the driver reports it.
    #[serde(default)]
    pub capability: Option<Version>,
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GPU {}", self.index)
    }
}

impl Gpu {
    /// A GPU that NVML does not know.
    #[cfg(test)]
    pub(crate) fn fake(index: u32, uuid: &str) -> Self {
        Self {
            index,
            uuid: uuid.into(),
            name: "fake".into(),
            memory: None,
            capability: None,
        }
    }

    /// The UUID as part of a file name. Older drivers put slashes in the UUID of a MIG slice.
    pub(crate) fn file_name(&self) -> String {
        self.uuid.replace('/', "_")
    }

    fn device(&self) -> Result<&'static Device<'static>, NvmlError> {
        let mut devices = DEVICES.iter().flatten();
        let found = devices.find(|(gpu, _)| gpu.uuid == self.uuid);
        found.map(|(_, device)| device).ok_or(NvmlError::NotFound)
    }

    /// The bytes that all processes together hold now.
    pub(crate) fn used_memory(&self) -> Result<u64, NvmlError> {
        match self.memory {
            Some(_) => Ok(self.device()?.memory_info()?.used),
            None => Ok(0),
        }
    }

    /// The tag and the bytes of each tagged process on the GPU. Empty if the driver does not report
    /// memory by process.
    pub(crate) fn tagged_processes(&self) -> Vec<(ProcessTag, u64)> {
        let processes = self.device().and_then(Device::running_compute_processes);
        let usage = processes.into_iter().flatten().filter_map(|process| {
            let UsedGpuMemory::Used(bytes) = process.used_gpu_memory else {
                return None;
            };
            Some((
                ProcessTag::of(Pid::from_raw(process.pid.cast_signed()))?,
                bytes,
            ))
        });
        usage.collect()
    }

    /// `None` unless the GPU is limited to one process. Under the Multi-Process Service that process
    /// is a server through which any number of jobs share the GPU, so the result is `None` too.
    pub(crate) fn exclusive_mode(&self) -> Option<ExclusiveMode> {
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
        let processes = query_gpus(slice::from_ref(self), Self::tagged_processes).remove(0);
        held_by(&processes.unwrap_or_default(), job)
    }
}

/// Applies `query` to each of `gpus`, with `None` for a GPU that does not answer in time.
pub(crate) fn query_gpus<T: Send + 'static>(gpus: &[Gpu], query: fn(&Gpu) -> T) -> Vec<Option<T>> {
    // Discovery has its own timeout, and must not count against that of a query.
    LazyLock::force(&DEVICES);
    let queries = gpus
        .iter()
        .cloned()
        .map(|gpu| (gpu.index, move || query(&gpu)));
    run_queries(queries, QUERY_TIMEOUT)
}

/// Runs queries, each given with the index of its GPU, on separate threads, because calls about a
/// broken GPU can block for ever. The first answer may take `timeout`, and each further answer
/// [`QUERY_TIMEOUT`]. A GPU is skipped while an earlier query about it is overdue.
fn run_queries<T: Send + 'static>(
    queries: impl Iterator<Item = (u32, impl FnOnce() -> T + Send + 'static)>,
    mut timeout: Duration,
) -> Vec<Option<T>> {
    let overdue = || OVERDUE.lock().unwrap_or_else(PoisonError::into_inner);
    overdue().retain(|(_, thread)| !thread.is_finished());
    let (sender, receiver) = mpsc::channel();
    let mut answers = Vec::new();
    let mut threads = BTreeMap::new();
    for (position, (index, query)) in queries.enumerate() {
        answers.push(None);
        let sender = sender.clone();
        let answer = move || drop(sender.send((position, query())));
        let is_overdue = overdue().iter().any(|(hung, _)| *hung == index);
        if !is_overdue && let Ok(thread) = thread::Builder::new().spawn(answer) {
            threads.insert(position, (index, thread));
        }
    }
    drop(sender);
    while let Ok((position, answer)) = receiver.recv_timeout(timeout) {
        answers[position] = Some(answer);
        threads.remove(&position);
        timeout = QUERY_TIMEOUT;
    }
    overdue().extend(threads.into_values());
    answers
}

/// Sums the bytes of the processes that carry the tag `job`.
pub(crate) fn held_by(usage: &[(ProcessTag, u64)], job: ProcessTag) -> u64 {
    usage
        .iter()
        .filter(|(tag, _)| *tag == job)
        .map(|(_, bytes)| bytes)
        .sum()
}

/// Runs [`discover`] on a thread, because a broken driver can block a call for ever.
fn discover_with_timeout() -> Result<Devices, GpuError> {
    let (sender, receiver) = mpsc::channel();
    let spawned = thread::Builder::new().spawn(move || {
        let _ = sender.send(discover());
    });
    if spawned.is_err() {
        return discover();
    }
    let devices = receiver.recv_timeout(DISCOVERY_TIMEOUT);
    devices.map_err(|_| GpuError::Driver("listing the GPUs timed out".to_owned()))?
}

/// Lists the GPUs that accept compute jobs.
fn discover() -> Result<Devices, GpuError> {
    let failed = |error: &NvmlError| match error {
        NvmlError::LibloadingError(_) | NvmlError::DriverNotLoaded => GpuError::NoDriver,
        other => GpuError::Driver(other.to_string()),
    };
    let nvml = NVML.as_ref().map_err(failed)?;
    let count = nvml.device_count().map_err(|error| failed(&error))?;
    let query = |index| move || schedulable_units(index, nvml.device_by_index(index)?);
    let queries = (0..count).map(|index| (index, query(index)));
    let mut found = Vec::new();
    for (index, answer) in run_queries(queries, DISCOVERY_TIMEOUT)
        .into_iter()
        .enumerate()
    {
        // A GPU that has fallen off the bus must not hide the others.
        match answer {
            Some(Ok(gpus)) => found.extend(gpus),
            Some(Err(error)) => tracing::warn!("GPU {index} is left out: {error}"),
            None => tracing::warn!("GPU {index} is left out: it does not answer"),
        }
    }
    Ok(found)
}

/// The units of one physical GPU that can be given to jobs: its MIG slices, or else the GPU itself.
fn schedulable_units(index: u32, device: Device<'_>) -> Result<Vec<(Gpu, Device<'_>)>, NvmlError> {
    if matches!(device.compute_mode(), Ok(ComputeMode::Prohibited)) {
        tracing::warn!("GPU {index} is left out: its compute mode is Prohibited");
        return Ok(Vec::new());
    }
    if let Err(lost @ NvmlError::GpuLost) = device.memory_info() {
        return Err(lost);
    }
    let capability = device.cuda_compute_capability().ok();
    let capability = capability.map(|found| Version::new(found.major, found.minor));
    let devices = if has_mig_enabled(&device) {
        (0..device.mig_device_count()?)
            .flat_map(|i| device.mig_device_by_index(i))
            .collect()
    } else {
        vec![device]
    };
    let gpus = devices.into_iter().map(|device| {
        let gpu = Gpu {
            index,
            uuid: device.uuid()?,
            name: device.name().unwrap_or_default(),
            // NVML's total includes the memory that the driver reserves for itself.
            memory: device
                .memory_info()
                .ok()
                .map(|memory| memory.free + memory.used),
            capability,
        };
        Ok((gpu, device))
    });
    gpus.collect()
}

fn has_mig_enabled(device: &Device<'_>) -> bool {
    device.mig_mode().is_ok_and(|mode| mode.current != 0)
}

/// The GPUs' numbers for `CUDA_VISIBLE_DEVICES`, under `CUDA_DEVICE_ORDER=PCI_BUS_ID`. `None` if
/// CUDA might number the machine's GPUs differently from NVML: if one is in MIG mode or does not
/// answer, or if NVML's order is not that of the bus.
pub fn cuda_ordinals(gpus: &[Gpu]) -> Option<Vec<u32>> {
    let nvml = NVML.as_ref().ok()?;
    let identify = move |index| {
        let device = nvml.device_by_index(index).ok()?;
        if has_mig_enabled(&device) || matches!(device.memory_info(), Err(NvmlError::GpuLost)) {
            return None;
        }
        let address = device
            .pci_info()
            .map(|pci| (pci.domain, pci.bus, pci.device));
        Some((device.uuid().ok()?, address.ok()))
    };
    let queries = (0..nvml.device_count().ok()?).map(|index| (index, move || identify(index)));
    let answers = run_queries(queries, QUERY_TIMEOUT).into_iter();
    let devices: Vec<_> = answers.map(Option::flatten).collect::<Option<_>>()?;
    if !devices
        .iter()
        .filter_map(|(_, address)| *address)
        .is_sorted()
    {
        return None;
    }
    let ordinal = |gpu: &Gpu| {
        let (uuid, _) = devices.get(gpu.index as usize)?;
        (*uuid == gpu.uuid).then_some(gpu.index)
    };
    gpus.iter().map(ordinal).collect()
}

/// Every GPU of this machine, including those that `CUDA_VISIBLE_DEVICES` hides.
pub(crate) fn all_gpus() -> Result<Vec<Gpu>, GpuError> {
    let devices = DEVICES.as_ref().map_err(Clone::clone)?;
    Ok(devices.iter().map(|(gpu, _)| gpu.clone()).collect())
}

/// The GPUs that an inherited `CUDA_VISIBLE_DEVICES` leaves visible.
pub fn visible_gpus() -> Result<Vec<Gpu>, GpuError> {
    let gpus = all_gpus()?;
    Ok(match env::var_os("CUDA_VISIBLE_DEVICES") {
        Some(list) => restrict(&gpus, &list.to_string_lossy()),
        None => gpus,
    })
}

/// Applies a value of `CUDA_VISIBLE_DEVICES` as CUDA does: the first invalid entry ends the list.
fn restrict(gpus: &[Gpu], list: &str) -> Vec<Gpu> {
    distinct(list.split(',').map_while(|name| match_name(gpus, name)))
}

/// The GPUs among `visible` that the user names, by number or by the start of their UUID.
pub fn find_gpus(visible: &[Gpu], names: &[String]) -> Result<Vec<Gpu>, Diagnostic> {
    let find = |name: &String| {
        match_name(visible, name).ok_or_else(|| {
            Diagnostic::new(format!("`{name}` does not name one visible GPU"))
                .hint(describe_visible(visible))
        })
    };
    Ok(distinct(
        names.iter().map(find).collect::<Result<Vec<_>, _>>()?,
    ))
}

/// Lists the numbers that the user could have given.
fn describe_visible(visible: &[Gpu]) -> String {
    let numbers: Vec<_> = visible.iter().map(|gpu| gpu.index.to_string()).collect();
    let under = env::var("CUDA_VISIBLE_DEVICES")
        .map(|list| format!(" with CUDA_VISIBLE_DEVICES={list}"))
        .unwrap_or_default();
    if numbers.is_empty() {
        return format!("no GPU is visible{under}");
    }
    let numbers = numbers.join(", ");
    format!("by nvidia-smi's numbers, the GPUs visible{under} are {numbers}")
}

/// The GPUs that one name stands for. A number matches all MIG slices of a GPU, and the start of a
/// UUID must be unambiguous.
fn match_name<'a>(gpus: &'a [Gpu], name: &str) -> Option<Vec<&'a Gpu>> {
    let name = name.trim();
    if let Ok(index) = name.parse::<u32>() {
        let found: Vec<_> = gpus.iter().filter(|gpu| gpu.index == index).collect();
        return (!found.is_empty()).then_some(found);
    }
    let found: Vec<_> = gpus
        .iter()
        .filter(|gpu| gpu.uuid.starts_with(name))
        .collect();
    (!name.is_empty() && found.len() == 1).then_some(found)
}

/// Flattens `groups` and drops repeated GPUs.
fn distinct<'a>(groups: impl IntoIterator<Item = Vec<&'a Gpu>>) -> Vec<Gpu> {
    let mut gpus = Vec::new();
    for gpu in groups.into_iter().flatten() {
        if !gpus.contains(gpu) {
            gpus.push(gpu.clone());
        }
    }
    gpus
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_inherited_list_is_read_as_cuda_reads_it() {
        let gpus: Vec<_> = (0..)
            .zip(["GPU-aa", "GPU-ab", "GPU-c"])
            .map(|(index, uuid)| Gpu::fake(index, uuid))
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
            let found: Vec<_> = restrict(&gpus, list).iter().map(|gpu| gpu.index).collect();
            assert_eq!(found, expected, "CUDA_VISIBLE_DEVICES={list}");
        }
    }
}
