//! Former names, until their users have moved on.
#![allow(missing_docs, deprecated, non_upper_case_globals)]

use std::io;

use crate::*;

#[deprecated(note = "use Gpu")]
pub type Card = Gpu;
#[deprecated(note = "use ProcessTag")]
pub type Mark = ProcessTag;
#[deprecated(note = "use GpuReservations")]
pub type Ledger = GpuReservations;
#[deprecated(note = "use MemoryRequest")]
pub type Share = MemoryRequest;
#[deprecated(note = "use GpuUsage")]
pub type Load = GpuUsage;
#[deprecated(note = "use ExclusiveMode")]
pub type Exclusive = ExclusiveMode;
#[deprecated(note = "use WakeReason")]
pub type Wake = WakeReason;
#[deprecated(note = "use SupervisedJob")]
pub type Supervised = SupervisedJob;
#[deprecated(note = "use RunnerPool")]
pub type Runners<R> = RunnerPool<R>;
#[deprecated(note = "use KILL_TIMEOUT")]
pub const PATIENCE: std::time::Duration = KILL_TIMEOUT;
#[deprecated(note = "use RunnerEvent")]
pub enum Heard<R> {
    Reply(R),
    Gone,
}
#[deprecated(note = "use find_gpus")]
pub fn find_cards(visible: &[Gpu], names: &[String]) -> Result<Vec<Gpu>, diagnostic::Diagnostic> {
    find_gpus(visible, names)
}
#[deprecated(note = "use visible_gpus")]
pub fn visible_cards() -> Result<Vec<Gpu>, GpuError> {
    visible_gpus()
}
#[deprecated(note = "use self_command")]
pub fn own_program() -> std::process::Command {
    self_command()
}
#[deprecated(note = "use restore_process_name")]
pub fn restore_name() {
    restore_process_name();
}
impl GpuReservations {
    #[deprecated(note = "use usage")]
    pub fn loads(&self, gpus: &[Gpu]) -> io::Result<Vec<Option<GpuUsage>>> {
        self.usage(gpus)
    }
}
