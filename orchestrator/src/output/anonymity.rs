//! `--no-anonymize`, and anonymizing the formats that are meant to be published.

use results::Anonymizer;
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

    /// Whether output in this format is anonymized.
    fn applies_to(self, format: TableFormat) -> bool {
        !self.no_anonymize && matches!(format, TableFormat::Md | TableFormat::Latex)
    }

    /// Anonymizes a table that is about to be printed, if the format calls for it. `rewrite` changes
    /// the table, and returns whether anything changed. `store` is where the results come from.
    pub fn apply(
        self,
        store: Option<&Store>,
        format: TableFormat,
        rewrite: impl FnOnce(&Anonymizer) -> bool,
    ) -> anyhow::Result<()> {
        if !self.applies_to(format) {
            return Ok(());
        }
        let anonymizer = match store {
            Some(store) => self.anonymizer(store, Vec::new())?,
            None => Some(Anonymizer::new(Vec::new(), Vec::new())),
        };
        if anonymizer.as_ref().is_some_and(rewrite) {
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
}
