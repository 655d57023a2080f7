//! One HTML page that needs no network and runs no script.

mod anonymize;
mod chart;
mod curves;
pub mod figures;

use base64::prelude::{BASE64_STANDARD, Engine};
use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::Table;
use crate::table::sheet::Sheet;
pub use anonymize::Anonymizer;
pub use chart::{Captions, Chart, MOST_SERIES, Point, Series};
pub use curves::curves;
use store::printable;

/// The most charts under one heading.
const MOST_CHARTS: usize = 48;

/// Everything that a page shows.
#[derive(Debug, Default)]
pub struct Report {
    /// The sweep's name.
    pub title: String,
    /// Where it stands, in one line.
    pub state: String,
    /// Its tables.
    pub parts: Vec<Part>,
    /// Each failed job's title and cause, and the end of its output.
    pub failures: Vec<(String, String)>,
    /// Where the figures come from: a name and its values.
    pub provenance: Vec<(&'static str, Vec<String>)>,
}

/// A table with its charts.
#[derive(Debug)]
pub struct Part {
    /// Its heading.
    pub title: String,
    /// The figures.
    pub table: Table,
    /// One that has no chart is left out.
    pub sections: Vec<Section>,
}

/// Charts of one kind.
#[derive(Debug)]
pub struct Section {
    heading: &'static str,
    text: String,
    charts: Vec<Chart>,
}

impl Section {
    /// `text` says how to read the charts.
    pub fn new(heading: &'static str, text: &str, mut charts: Vec<Chart>) -> Self {
        let mut text = text.to_owned();
        if charts.len() > MOST_CHARTS {
            text += &format!(
                " Only {MOST_CHARTS} of {} charts are shown; choose with --where.",
                charts.len()
            );
            charts.truncate(MOST_CHARTS);
        }
        Self {
            heading,
            text,
            charts,
        }
    }
}

impl Report {
    /// The page.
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
                    p.state { (self.state) }
                    @for part in &self.parts { (part.markup()) }
                    (self.failures())
                    h2 { "Provenance" }
                    dl {
                        @for (name, values) in self.provenance.iter().filter(|(_, values)| !values.is_empty()) {
                            dt { (name) }
                            dd { @for value in values { div { (printable(value)) } } }
                        }
                    }
                }
            }
        };
        page.into_string()
    }

    fn failures(&self) -> Markup {
        html! {
            @if !self.failures.is_empty() { h2 { "Failures" } }
            @for (title, output) in &self.failures {
                p.failure { (printable(title)) }
                @if !output.is_empty() { pre { (output) } }
            }
        }
    }
}

impl Part {
    fn markup(&self) -> Markup {
        html! {
            h2 { (printable(&self.title)) }
            @for sheet in self.table.sheets() { (table(&sheet)) }
            @for section in self.sections.iter().filter(|section| !section.charts.is_empty()) {
                h3 { (section.heading) }
                p.note { (section.text) }
                div.charts { @for chart in &section.charts { (figure(chart)) } }
            }
        }
    }
}

fn table(sheet: &Sheet) -> Markup {
    html! {
        div.scrolls { table {
            thead {
                @if sheet.has_groups() {
                    tr {
                        td colspan=(sheet.keys.len()) {}
                        @for group in sheet.groups() { th.group colspan=(group.len()) { (printable(&group[0].group)) } }
                    }
                }
                tr {
                    @for column in &sheet.keys { th.key { (printable(&column.name)) } }
                    @for column in &sheet.figures { th { (printable(&column.heading())) } }
                }
            }
            tbody {
                @for row in 0..sheet.rows() {
                    tr.footer[row + sheet.footer >= sheet.rows()] {
                        @for column in &sheet.keys { td.key { (printable(&column.fields[row].text)) } }
                        @for field in sheet.figures.iter().map(|column| &column.fields[row]) {
                            td.best[field.best] { (field.text) }
                        }
                    }
                }
            }
        } }
        @for note in &sheet.notes { p.note { (printable(note)) } }
    }
}

fn figure(chart: &Chart) -> Markup {
    let words = chart
        .title
        .split(|c: char| !c.is_alphanumeric())
        .filter(|word| !word.is_empty());
    let file = format!("{}.svg", Vec::from_iter(words).join("-"));
    let address = format!(
        "data:image/svg+xml;base64,{}",
        BASE64_STANDARD.encode(&chart.svg)
    );
    html! {
        figure {
            div role="img" aria-label=(printable(&chart.title)) { (PreEscaped(&chart.svg)) }
            a download=(file) href=(address) { "Save as SVG" }
        }
    }
}
