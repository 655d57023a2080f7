//! The shipped recipes must plan the runs that the published figures belong to.

use std::collections::BTreeSet;

use cover_protocol::published;

use crate::{Project, repository};

#[test]
fn every_row_of_the_papers_tables_has_its_own_published_figures() {
    for (recipe, table, cells) in [
        ("table1", "1", 16),
        ("table2", "2", 44),
        ("iemocap", "S11", 11),
    ] {
        let recipe = repository(&format!("recipes/{recipe}.toml"));
        let plan = Project::new().plan_file(&recipe, "seed=42").unwrap();
        let mut rows = BTreeSet::new();
        for run in &plan.table.runs {
            let mut figures = published::figures(&run.params).unwrap();
            figures.retain(|figure| figure.table == table);
            assert_eq!(figures.len(), 4, "{}", run.label);
            rows.insert(format!("{figures:?}"));
        }
        assert_eq!(rows.len(), cells);
    }
}
