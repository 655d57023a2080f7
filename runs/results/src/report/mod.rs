//! `orch report`: a self-contained HTML page, which needs no network and runs no script.

mod chart;
mod curves;
mod panels;
mod provenance;
mod sections;

use base64::prelude::{BASE64_STANDARD, Engine};
use diagnostic::printable;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::table::text_table::TextTable;
use crate::{Anonymizer, Table};
pub use chart::{Chart, ChartLabels, MAX_SERIES, Point, Series};
pub use panels::{Panel, PanelRow, truncation_note};
pub use provenance::Provenance;

/// The maximum number of charts under one heading.
const MAX_CHARTS: usize = 48;

/// The content of the page.
#[derive(Debug)]
pub struct Report {
    /// The sweep's name.
    pub title: String,
    /// The sweep's status, in one line.
    pub status: String,
    pub tables: Vec<TableSection>,
    /// For each failed job, its title with the error, and the end of its output.
    pub failures: Vec<(String, String)>,
    pub provenance: Provenance,
}

/// A table under its heading, followed by its charts.
#[derive(Debug)]
pub struct TableSection {
    title: String,
    table: Table,
    chart_sections: Vec<ChartSection>,
}

/// Charts of one kind under a heading. A section without charts is not shown.
#[derive(Debug)]
pub struct ChartSection {
    heading: &'static str,
    text: String,
    charts: Vec<Chart>,
}

impl ChartSection {
    /// `text` explains how to read the charts.
    pub fn new(heading: &'static str, text: &str, mut charts: Vec<Chart>) -> Self {
        let mut text = text.to_owned();
        if charts.len() > MAX_CHARTS {
            text += &format!(
                " Only {MAX_CHARTS} of {} charts are shown; choose with --where.",
                charts.len()
            );
            charts.truncate(MAX_CHARTS);
        }
        Self {
            heading,
            text,
            charts,
        }
    }
}

impl Report {
    /// Anonymizes everything but the tables, which [`TableSection::new`] anonymizes before it draws
    /// their charts.
    pub fn anonymize(&mut self, anonymizer: &Anonymizer) {
        self.title = anonymizer.text(&self.title);
        for section in &mut self.tables {
            section.title = anonymizer.text(&section.title);
        }
        for (title, output) in &mut self.failures {
            *title = anonymizer.text(title);
            *output = anonymizer.text(output);
        }
        self.provenance.anonymize(anonymizer);
    }

    /// Renders the page.
    pub fn html(&self) -> String {
        let page = html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                    title { (printable(&self.title)) }
                    style { (PreEscaped(include_str!("page.css"))) }
                }
                body {
                    h1 { (printable(&self.title)) }
                    p.state { (self.status) }
                    @for section in &self.tables { (section.html()) }
                    (self.failures_html())
                    h2 { "Provenance" }
                    dl {
                        @for (name, values) in self.provenance.entries() {
                            dt { (name) }
                            dd { @for value in values { div { (printable(value)) } } }
                        }
                    }
                }
            }
        };
        page.into_string()
    }

    /// The section that lists the failures, which is empty if there are none.
    fn failures_html(&self) -> Markup {
        html! {
            @if !self.failures.is_empty() { h2 { "Failures" } }
            @for (title, output) in &self.failures {
                p.failure { (printable(title)) }
                @if !output.is_empty() { pre { (output) } }
            }
        }
    }
}

impl TableSection {
    /// The section's heading, tables and charts.
    fn html(&self) -> Markup {
        html! {
            h2 { (printable(&self.title)) }
            @for table in self.table.text_tables() { (table_html(&table)) }
            @for section in self.chart_sections.iter().filter(|section| !section.charts.is_empty()) {
                h3 { (section.heading) }
                p.note { (section.text) }
                div.charts { @for chart in &section.charts { (chart_html(chart)) } }
            }
        }
    }
}

/// The table as HTML, followed by its notes.
fn table_html(table: &TextTable) -> Markup {
    html! {
        div.scrolls { table {
            thead {
                @if table.has_groups() {
                    tr {
                        td colspan=(table.keys.len()) {}
                        @for group in table.groups() { th.group colspan=(group.len()) { (printable(&group[0].group)) } }
                    }
                }
                tr {
                    @for column in &table.keys { th.key { (printable(&column.name)) } }
                    @for column in &table.values { th { (printable(&column.heading())) } }
                }
            }
            tbody {
                @for row in 0..table.row_count() {
                    tr.footer[table.is_footer(row)] {
                        @for column in &table.keys { td.key { (printable(&column.fields[row].text)) } }
                        @for field in table.values.iter().map(|column| &column.fields[row]) {
                            td.best[field.is_best] { (field.text) }
                        }
                    }
                }
            }
        } }
        @for note in &table.notes { p.note { (printable(note)) } }
    }
}

/// The chart as an inline SVG figure, with a link that saves it.
fn chart_html(chart: &Chart) -> Markup {
    let words = chart
        .title
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty());
    let file = format!("{}.svg", Vec::from_iter(words).join("-"));
    let data_url = format!(
        "data:image/svg+xml;base64,{}",
        BASE64_STANDARD.encode(&chart.svg)
    );
    html! {
        figure {
            div role="img" aria-label=(printable(&chart.title)) { (PreEscaped(&chart.svg)) }
            a download=(file) href=(data_url) { "Save as SVG" }
        }
    }
}
