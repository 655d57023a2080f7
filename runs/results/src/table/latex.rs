//! A sheet as a booktabs `tabular`.

use super::sheet::{Column, Field, NOTHING, Sheet};
use store::printable;

/// The accented letters that LaTeX's default font encoding lacks.
const UNKNOWN_LETTERS: &str = "ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų";

/// The signs that our tables and common labels use, as mathematics.
const SYMBOLS: [(char, &str); 24] = [
    ('±', "pm"),
    ('×', "times"),
    ('÷', "div"),
    ('↑', "uparrow"),
    ('↓', "downarrow"),
    ('→', "rightarrow"),
    ('≤', "leq"),
    ('≥', "geq"),
    ('†', "dagger"),
    ('Δ', "Delta"),
    ('α', "alpha"),
    ('β', "beta"),
    ('γ', "gamma"),
    ('δ', "delta"),
    ('ε', "epsilon"),
    ('η', "eta"),
    ('θ', "theta"),
    ('λ', "lambda"),
    ('μ', "mu"),
    ('π', "pi"),
    ('ρ', "rho"),
    ('σ', "sigma"),
    ('τ', "tau"),
    ('ω', "omega"),
];

pub fn render(sheet: &Sheet) -> String {
    let line = |texts: Vec<String>| format!("{} \\\\\n", texts.join(" & "));
    let mut text = format!(
        "% needs \\usepackage{{booktabs}}\n\\begin{{tabular}}{{{}{}}}\n\\toprule\n",
        "l".repeat(sheet.keys.len()),
        "r".repeat(sheet.figures.len())
    );
    if sheet.has_groups() {
        let (mut titles, mut rules) = (vec![String::new(); sheet.keys.len()], String::new());
        let mut last = sheet.keys.len();
        for group in sheet.groups() {
            let (span, title) = (group.len(), escape(&group[0].group));
            titles.push(format!("\\multicolumn{{{span}}}{{c}}{{{title}}}"));
            rules += &format!("\\cmidrule(lr){{{}-{}}}", last + 1, last + span);
            last += span;
        }
        text += &format!("{}{rules}\n", line(titles));
    }
    text += &line(
        sheet
            .columns()
            .map(Column::heading)
            .map(|name| escape(&name))
            .collect(),
    );
    for row in 0..sheet.rows() {
        if row == 0 || row + sheet.footer == sheet.rows() {
            text += "\\midrule\n";
        }
        let keys = sheet
            .keys
            .iter()
            .map(|column| escape(&column.fields[row].text));
        let figures = sheet
            .figures
            .iter()
            .map(|column| figure(&column.fields[row]));
        text += &line(keys.chain(figures).collect());
    }
    text += "\\bottomrule\n\\end{tabular}\n";
    let note =
        |note: &String| format!("\\par\\smallskip{{\\footnotesize {}\\par}}\n", escape(note));
    text + &sheet.notes.iter().map(note).collect::<String>()
}

fn figure(field: &Field) -> String {
    let text = match &*field.text {
        NOTHING => "--".to_owned(),
        number => escape(number).replace('-', "$-$"),
    };
    if field.best {
        format!("\\textbf{{{text}}}")
    } else {
        text
    }
}

fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for character in printable(text).chars() {
        let symbol = SYMBOLS.iter().find(|(sign, _)| *sign == character);
        escaped += &match (character, symbol) {
            (_, Some((_, name))) => format!("$\\{name}$"),
            ('&' | '%' | '$' | '#' | '_' | '{' | '}', _) => format!("\\{character}"),
            ('\\', _) => "\\textbackslash{}".to_owned(),
            ('~', _) => "\\textasciitilde{}".to_owned(),
            ('^', _) => "\\textasciicircum{}".to_owned(),
            ('<' | '>' | '|', _) => format!("${character}$"),
            // At the start of a row, the `\\` before it would take these for its arguments.
            ('[' | '*', _) => format!("{{{character}}}"),
            ('-' | '`' | '\'', _) if escaped.ends_with(['-', '`', '\'', '!', '?']) => {
                format!("{{}}{character}")
            }
            (' '..='~' | '–' | '—' | '‘' | '’' | '“' | '”', _) => character.to_string(),
            ('À'..='ž', _) if !UNKNOWN_LETTERS.contains(character) => character.to_string(),
            // pdfLaTeX stops at a character that it does not know; XeLaTeX and LuaLaTeX know all.
            _ => format!(
                "\\ifdefined\\Umathchar {character}\\else(U+{:04X})\\fi{{}}",
                u32::from(character)
            ),
        };
    }
    escaped
}
