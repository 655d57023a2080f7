//! The user's `[slurm]` table.

use std::time::Duration;

use schemars::JsonSchema;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::Resources;
use super::flags::Flag;

/// How jobs are submitted. None of these settings is part of a job's id.
#[derive(Clone, Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub(super) partition: Option<String>,
    /// For the jobs that take no GPU.
    pub(super) cpu_partition: Option<String>,
    pub(super) account: Option<String>,
    pub(super) time: Option<Minutes>,
    pub(super) gpu_type: Option<String>,
    pub(super) memory: Option<String>,
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    pub(super) setup: Vec<String>,
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    flags: Vec<Flag>,
    /// More flags for the jobs that take GPUs.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    gpu_flags: Vec<Flag>,
    /// More flags for the jobs that take no GPU.
    #[serde(deserialize_with = "one_or_many")]
    #[schemars(with = "OneOrMany")]
    cpu_flags: Vec<Flag>,
    cpus: Option<Count>,
    max_queued: Option<Count>,
    poll_seconds: Option<Count>,
}

impl Settings {
    /// The user's flags for a job with this many GPUs. Of two flags with one name, the later wins.
    pub(super) fn flags(&self, gpus: u32) -> impl Iterator<Item = &Flag> + Clone {
        let specific = if gpus > 0 {
            &self.gpu_flags
        } else {
            &self.cpu_flags
        };
        self.flags.iter().chain(specific)
    }

    /// The cores that a job gets: its own `cpus`, or else what the flags or the `cpus` setting say.
    pub fn cpus(&self, resources: Resources) -> usize {
        if let Some(cpus) = resources.cpus {
            return cpus as usize;
        }
        let gpus = resources.gpus;
        let count = |name| {
            let flag = self.flags(gpus).filter(|flag| flag.name() == name).last()?;
            flag.value().parse::<usize>().ok()
        };
        match count("cpus-per-gpu") {
            Some(per_gpu) if gpus > 0 => per_gpu.saturating_mul(gpus as usize),
            _ => count("cpus-per-task").unwrap_or(self.cpus.map_or(4, |count| count.0 as usize)),
        }
    }

    /// The most jobs that a sweep has in Slurm at once, running or not.
    pub fn max_queued(&self) -> usize {
        self.max_queued.map_or(100, |count| count.0 as usize)
    }

    /// The time between two `squeue` calls.
    pub fn poll_interval(&self) -> Duration {
        Duration::from_secs(self.poll_seconds.map_or(30, |count| count.0).into())
    }
}

/// A list of strings, or a single string in place of a list of one.
#[derive(Deserialize, JsonSchema)]
#[serde(untagged, expecting = "expected a text in quotes, or a list of them")]
enum OneOrMany {
    One(String),
    Many(Vec<String>),
}

fn one_or_many<'de, D: Deserializer<'de>, T>(deserializer: D) -> Result<Vec<T>, D::Error>
where
    T: TryFrom<String, Error: std::fmt::Display>,
{
    let texts = match OneOrMany::deserialize(deserializer)? {
        OneOrMany::One(text) => vec![text],
        OneOrMany::Many(texts) => texts,
    };
    let read = |text| T::try_from(text).map_err(D::Error::custom);
    texts.into_iter().map(read).collect()
}

/// Converts a float without a fraction. As elsewhere in a recipe, `30.0` and `1e3` are whole numbers.
fn whole_number(number: f64) -> Option<u32> {
    Some(number as u32).filter(|&whole| f64::from(whole) == number)
}

/// A whole number from 1 on.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(try_from = "f64")]
#[schemars(extend("type" = "integer", "minimum" = 1))]
struct Count(u32);

impl TryFrom<f64> for Count {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        let count = whole_number(number).filter(|&count| count > 0);
        count.map(Self).ok_or("expected a whole number from 1 on")
    }
}

/// A time limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(try_from = "Value")]
pub(super) struct Minutes(pub u64);

impl Minutes {
    /// Parses the time formats of `sbatch --time`, rounding seconds up.
    fn parse(text: &str) -> Option<Self> {
        let (days, clock) = text
            .split_once('-')
            .map_or((None, text), |(days, clock)| (Some(days), clock));
        let number = |text: &str| text.parse::<u32>().ok().map(u64::from);
        let parts: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
        let units: &[u64] = match (days, parts.len()) {
            (None, 1 | 2) => &[60, 1],
            (_, 1..=3) => &[3600, 60, 1],
            _ => return None,
        };
        let seconds: u64 = parts
            .iter()
            .zip(units)
            .map(|(part, unit)| part * unit)
            .sum();
        Some(Self(
            days.map_or(Some(0), number)? * 24 * 60 + seconds.div_ceil(60),
        ))
    }
}

impl TryFrom<Value> for Minutes {
    type Error = &'static str;

    fn try_from(json: Value) -> Result<Self, Self::Error> {
        let minutes = (json.as_f64().and_then(whole_number))
            .map(|minutes| Self(minutes.into()))
            .or_else(|| Self::parse(json.as_str()?));
        minutes.ok_or(r#"expected minutes, or a time in quotes such as "12:00:00" or "2-00:00:00""#)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_sbatch_reads_them() {
        let times = [
            ("90", 90),
            ("1:30", 2),
            ("12:00:00", 720),
            ("2-3", 3060),
            ("1-0:30", 1470),
        ];
        for (text, minutes) in times {
            assert_eq!(Minutes::parse(text), Some(Minutes(minutes)), "{text}");
        }
        for text in ["", "12h", "1:2:3:4", "-5"] {
            assert_eq!(Minutes::parse(text), None, "{text}");
        }
    }

    #[test]
    fn a_table_may_be_written_as_the_rest_of_a_recipe_is() {
        let read = |json| serde_json::from_str::<Settings>(json).map(|read| format!("{read:?}"));
        assert_eq!(
            read(r#"{"cpus": 8.0, "max_queued": 1e3, "time": 90.0, "setup": "a", "flags": "--qos=b"}"#).unwrap(),
            read(r#"{"cpus": 8, "max_queued": 1000, "time": 90, "setup": ["a"], "flags": ["--qos=b"]}"#).unwrap(),
        );
        for json in [
            r#"{"cpus": 1.5}"#,
            r#"{"cpus": 0}"#,
            r#"{"flags": "--wait"}"#,
        ] {
            assert!(read(json).is_err(), "{json}");
        }
    }
}
