//! The variables that tell a job on this host which GPUs are its own.

use launch::Gpu;

/// `CUDA_VISIBLE_DEVICES` for a job with these GPUs, and the variables that go with it.
///
/// A user's program gets numbers wherever they are unambiguous, because some releases of vLLM and
/// DeepSpeed call `int()` on the entries. A worker gets UUIDs.
pub fn gpu_variables(gpus: &[Gpu], is_worker: bool) -> Vec<(&'static str, String)> {
    let uuids: Vec<&str> = gpus.iter().map(|gpu| gpu.uuid.as_str()).collect();
    let mut variables = vec![("ORCH_GPU_UUIDS", uuids.join(","))];
    if !is_worker
        && !gpus.is_empty()
        && let Some(ordinals) = launch::cuda_ordinals(gpus)
    {
        let ordinals: Vec<String> = ordinals.iter().map(u32::to_string).collect();
        variables.push(("CUDA_VISIBLE_DEVICES", ordinals.join(",")));
        variables.push(("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned()));
    } else {
        variables.push(("CUDA_VISIBLE_DEVICES", uuids.join(",")));
    }
    variables
}
