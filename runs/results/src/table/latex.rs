//! Renders a table as a LaTeX `tabular` in booktabs style.

use diagnostic::printable;

use super::text_table::{Field, NO_VALUE, TextTable};

/// The accented letters that LaTeX's default font encoding lacks.
const UNSUPPORTED_LETTERS: &str = "ÐðÞþĄąĐđĘęĦħĮįĸĿŀŉŊŋŦŧŲų";

/// The symbols that tables and common labels contain, with their math-mode commands.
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

/// The table as a `tabular`, followed by its notes.
pub fn render(table: &TextTable) -> String {
    let line = |texts: Vec<String>| format!("{} \\\\\n", texts.join(" & "));
    let mut text = format!(
        "% needs \\usepackage{{booktabs}}\n\\begin{{tabular}}{{{}{}}}\n\\toprule\n",
        "l".repeat(table.keys.len()),
        "r".repeat(table.values.len())
    );
    if table.has_groups() {
        let mut titles = vec![String::new(); table.keys.len()];
        let mut rules = String::new();
        let mut last = table.keys.len();
        for group in table.groups() {
            let span = group.len();
            let title = escape(&group[0].group);
            titles.push(format!("\\multicolumn{{{span}}}{{c}}{{{title}}}"));
            rules += &format!("\\cmidrule(lr){{{}-{}}}", last + 1, last + span);
            last += span;
        }
        text += &format!("{}{rules}\n", line(titles));
    }
    let headings = table.columns().map(|column| escape(&column.heading()));
    text += &line(headings.collect());
    for row in 0..table.row_count() {
        if row == 0 || table.is_footer(row) {
            text += "\\midrule\n";
        }
        let keys = table.keys.iter().map(|column| &column.fields[row]);
        let values = table.values.iter().map(|column| &column.fields[row]);
        let keys = keys.map(|field| escape(&field.text));
        text += &line(keys.chain(values.map(render_number)).collect());
    }
    text += "\\bottomrule\n\\end{tabular}\n";
    for note in &table.notes {
        text += &format!("\\par\\smallskip{{\\footnotesize {}\\par}}\n", escape(note));
    }
    text
}

/// A numeric field in LaTeX, with true minus signs, and bold if it is the best.
fn render_number(field: &Field) -> String {
    let text = match &*field.text {
        NO_VALUE => "--".to_owned(),
        number => escape(number).replace('-', "$-$"),
    };
    if field.is_best {
        format!("\\textbf{{{text}}}")
    } else {
        text
    }
}

/// Escapes text so that LaTeX prints it as written.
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
            // Prevents ligatures such as `--` and ``!` ``.
            ('-' | '`' | '\'', _) if escaped.ends_with(['-', '`', '\'', '!', '?']) => {
                format!("{{}}{character}")
            }
            (' '..='~' | '–' | '—' | '‘' | '’' | '“' | '”', _) => character.to_string(),
            ('À'..='ž', _) if !UNSUPPORTED_LETTERS.contains(character) => character.to_string(),
            // pdfLaTeX stops at an unsupported character, so it gets the code point instead.
            // XeLaTeX and LuaLaTeX, which define \Umathchar, accept every character.
            _ => format!(
                "\\ifdefined\\Umathchar {character}\\else(U+{:04X})\\fi{{}}",
                u32::from(character)
            ),
        };
    }
    escaped
}
