//! Former names, until their callers have moved.
#![allow(missing_docs)]
use crate::*;
use std::path::{Path, PathBuf};
type R<T> = Result<T, StoreError>;
#[deprecated(note = "use JobLock")]
pub type Claim = JobLock;
#[deprecated(note = "use Lease")]
pub type Holder = Lease;
#[deprecated(note = "use GcOptions")]
pub type Wanted = GcOptions;
#[deprecated(note = "use GcItem")]
pub type Garbage = GcItem;
#[deprecated(note = "use MetricsRow")]
pub type Reading = MetricsRow;
#[deprecated(note = "use FinalMetrics")]
pub type Reported = FinalMetrics;
#[deprecated(note = "use HistoryReader")]
pub type Journal = HistoryReader;
#[deprecated(note = "use GpuInfo")]
pub type UsedCard = GpuInfo;
#[deprecated(note = "use AttemptEnd")]
pub type End = AttemptEnd;
#[deprecated(note = "use StartMode")]
pub type Start = StartMode;
#[deprecated(note = "use FailureCause")]
pub type Cause = FailureCause;
#[deprecated(note = "use X_AXIS_COUNTERS")]
pub const COUNTERS: [&str; 5] = X_AXIS_COUNTERS;
pub trait At<T> {
    #[deprecated(note = "use IoContext::io_context")]
    fn at(self, action: &'static str, path: &Path) -> R<T>;
}
impl<T> At<T> for std::io::Result<T> {
    fn at(self, action: &'static str, path: &Path) -> R<T> {
        self.io_context(action, path)
    }
}
#[deprecated(note = "use hostname")]
pub fn host() -> String {
    hostname()
}
#[deprecated(note = "use parse_rows")]
pub fn rows(lines: &[u8]) -> impl Iterator<Item = Metrics> {
    parse_rows(lines)
}
#[deprecated(note = "use diagnostic::printable")]
pub fn printable(text: &str) -> String {
    diagnostic::printable(text)
}
#[deprecated(note = "use diagnostic::quoted_list")]
pub fn quoted_list(names: impl IntoIterator<Item = impl std::fmt::Display>) -> String {
    diagnostic::quoted_list(names)
}
impl JobFolder {
    #[deprecated(note = "use try_lock")]
    pub fn claim(&self) -> R<Option<JobLock>> {
        self.try_lock()
    }
    #[deprecated(note = "use is_in_use")]
    pub fn is_claimed(&self) -> R<bool> {
        self.is_in_use()
    }
    #[deprecated(note = "use latest_attempt_number")]
    pub fn latest_number(&self) -> R<u32> {
        self.latest_attempt_number()
    }
    #[deprecated(note = "use clear_submission")]
    pub fn withdraw(&self) -> R<()> {
        self.clear_submission()
    }
    #[deprecated(note = "use is_submitted_as")]
    pub fn awaits(&self, name: &str) -> R<bool> {
        self.is_submitted_as(name)
    }
    #[deprecated(note = "use assign_task")]
    pub fn assign(&self, name: &str, id: &str) -> R<bool> {
        self.assign_task(name, id)
    }
    #[deprecated(note = "use assigned_task")]
    pub fn task(&self, name: &str) -> R<Option<String>> {
        self.assigned_task(name)
    }
    #[deprecated(note = "use abandoned_attempt")]
    pub fn abandoned(&self) -> R<Option<Attempt>> {
        self.abandoned_attempt()
    }
    #[deprecated(note = "use slurm_log_tail")]
    pub fn slurm_tail(&self) -> String {
        self.slurm_log_tail()
    }
    #[deprecated(note = "use read_attempt")]
    pub fn record(&self, number: u32) -> R<Option<Attempt>> {
        self.read_attempt(number)
    }
    #[deprecated(note = "use verified_output")]
    pub fn output(&self, success: &Success) -> R<PathBuf> {
        self.verified_output(success)
    }
    #[deprecated(note = "use verified_file")]
    pub fn output_file(&self, success: &Success, name: &str) -> R<PathBuf> {
        self.verified_file(success, name)
    }
}
impl AttemptFolder {
    #[deprecated(note = "use log_tail")]
    pub fn tail(&self) -> String {
        self.log_tail()
    }
}
impl JobLock {
    #[deprecated(note = "use start_mode")]
    pub fn next_start(&self, number: u32, resumable: bool) -> R<StartMode> {
        self.start_mode(number, resumable)
    }
}
impl Store {
    #[deprecated(note = "use remote_lease")]
    pub fn holder_elsewhere(&self) -> R<Option<Lease>> {
        self.remote_lease()
    }
    #[deprecated(note = "use check_no_remote_lease")]
    pub fn check_host(&self) -> R<()> {
        self.check_no_remote_lease()
    }
    #[deprecated(note = "use executables_folder")]
    pub fn programs(&self) -> PathBuf {
        self.executables_folder()
    }
    #[deprecated(note = "use digest_cache_folder")]
    pub fn digests(&self) -> PathBuf {
        self.digest_cache_folder()
    }
    #[deprecated(note = "use check_free_space")]
    pub fn check_room(&self) -> R<u64> {
        self.check_free_space()
    }
}
impl Index<'_> {
    #[deprecated(note = "use get_or_compute")]
    pub fn derived<T: serde::Serialize + serde::de::DeserializeOwned, E>(
        &mut self,
        key: &[u8],
        stamp: &[u8],
        derive: impl FnOnce() -> Result<T, E>,
    ) -> Result<T, E> {
        self.get_or_compute(key, stamp, derive)
    }
}
