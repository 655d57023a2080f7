//! `--no-anonymize`, and anonymizing the formats that are meant to be published.

use results::{Anonymizer, SimpleTable, Table};
use store::Store;

use super::{TableFormat, say};

const NOTICE: &str =
    "paths and names in the table are anonymized; `results` and `score` take --no-anonymize";

/// The flag `--no-anonymize`.
#[derive(Clone, Copy, Debug, Default, clap::Args)]
pub struct Anonymity {
    /// Keep absolute paths, host names and user names in a report, Markdown or LaTeX
    #[arg(long, global = true)]
    no_anonymize: bool,
}

impl Anonymity {
    /// An anonymizer for the store's sweeps and for the `hosts` that have run their jobs. `None`
    /// with `--no-anonymize`.
    pub fn anonymizer(
        self,
        store: &Store,
        mut hosts: Vec<String>,
    ) -> anyhow::Result<Option<Anonymizer>> {
        if self.no_anonymize {
            return Ok(None);
        }
        let mut folders = vec![store.root().to_owned()];
        for sweep in store.sweeps()? {
            folders.extend(sweep.recipe.parent().map(Into::into));
            hosts.push(sweep.host);
        }
        Ok(Some(Anonymizer::new(hosts, folders)))
    }

    fn applies_to(self, format: TableFormat) -> bool {
        !self.no_anonymize && matches!(format, TableFormat::Md | TableFormat::Latex)
    }

    /// Anonymizes a table that is about to be printed, and prints a notice if anything changed.
    pub fn apply(
        self,
        store: &Store,
        table: &mut Table,
        format: TableFormat,
    ) -> anyhow::Result<()> {
        if self.applies_to(format)
            && let Some(anonymizer) = self.anonymizer(store, Vec::new())?
            && anonymizer.table(table)
        {
            say(NOTICE);
        }
        Ok(())
    }

    /// Anonymizes a table's heading, if the format calls for it.
    pub fn heading(self, text: &str, format: TableFormat) -> String {
        if self.applies_to(format) {
            Anonymizer::new(Vec::new(), Vec::new()).text(text)
        } else {
            text.to_owned()
        }
    }

    /// As [`Self::apply`], for a table that comes from no store.
    #[cfg_attr(not(feature = "paper"), expect(dead_code))]
    pub fn apply_to_simple(self, table: &mut SimpleTable, format: TableFormat) {
        if self.applies_to(format) && Anonymizer::new(Vec::new(), Vec::new()).simple_table(table) {
            say(NOTICE);
        }
    }
}
