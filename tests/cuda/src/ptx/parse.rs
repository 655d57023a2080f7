//! Splits PTX into statements, and a statement into its operands.

use anyhow::{Context, Result};

/// One statement, without its terminator.
#[derive(Clone, Copy, Debug)]
pub enum Statement<'a> {
    /// The signature of an `.entry` or `.func`, up to its body.
    Signature(&'a str),
    OpenScope,
    CloseScope,
    Label(&'a str),
    /// A declaration, which starts with a dot.
    Directive(&'a str),
    Instruction(&'a str),
}

/// The text without comments, debug information and the directives that end at a line break.
/// Every line keeps its number.
pub fn strip(ptx: &str) -> String {
    let mut stripped = String::with_capacity(ptx.len());
    for line in ptx.lines() {
        let code = line.split("//").next().unwrap_or_default();
        match code.split_whitespace().next() {
            Some(".section") => break,
            Some(".loc" | ".file" | ".version" | ".target" | ".address_size") => {}
            _ => stripped.push_str(code),
        }
        stripped.push('\n');
    }
    stripped
}

/// The statements of stripped PTX, each with its line number.
pub fn statements(mut text: &str) -> Result<Vec<(usize, Statement<'_>)>> {
    let mut statements = Vec::new();
    let mut line = 1;
    while let Some(start) = text.find(|c: char| !c.is_whitespace()) {
        line += text[..start].matches('\n').count();
        let (statement, length) = first_statement(&text[start..])
            .with_context(|| format!("line {line}: a statement without an end"))?;
        statements.push((line, statement));
        line += text[start..start + length].matches('\n').count();
        text = &text[start + length..];
    }
    Ok(statements)
}

/// The statement at the start of `text`, and its length with its terminator.
fn first_statement(text: &str) -> Option<(Statement<'_>, usize)> {
    if text.starts_with('{') {
        return Some((Statement::OpenScope, 1));
    }
    if text.starts_with('}') {
        return Some((Statement::CloseScope, 1));
    }
    let name_end = text.find(|c: char| !c.is_alphanumeric() && !"_$".contains(c))?;
    if text[name_end..].starts_with(':') {
        return Some((Statement::Label(&text[..name_end]), name_end + 1));
    }
    let end = text.find(';')?;
    let statement = text[..end].trim_end();
    if !text.starts_with('.') {
        return Some((Statement::Instruction(statement), end + 1));
    }
    let is_signature = statement.contains(".entry") || statement.contains(".func");
    match statement.find('{') {
        Some(body) if is_signature => Some((Statement::Signature(&text[..body]), body)),
        _ => Some((Statement::Directive(statement), end + 1)),
    }
}

/// Splits at the commas that are outside braces.
pub fn operands(text: &str) -> Vec<&str> {
    let mut depth = 0;
    let parts = text.split(|c| {
        match c {
            '{' => depth += 1,
            '}' => depth -= 1,
            _ => {}
        }
        c == ',' && depth == 0
    });
    parts
        .map(str::trim)
        .filter(|part| !part.is_empty())
        .collect()
}

/// The elements of `{a, b}`, or the operand itself if it is no vector.
pub fn elements(operand: &str) -> Vec<&str> {
    operands(operand.trim().trim_start_matches('{').trim_end_matches('}'))
}

/// The bits of an integer literal, or of a float in hexadecimal (`0f3F800000`, `0d…`).
pub fn literal(text: &str) -> Option<u64> {
    if text == "WARP_SZ" {
        return Some(super::LANES as u64);
    }
    if let Some(magnitude) = text.strip_prefix('-') {
        return literal(magnitude).map(u64::wrapping_neg);
    }
    let text = text.trim_end_matches('U');
    match text.get(..2) {
        Some("0x" | "0X" | "0f" | "0F" | "0d" | "0D") => u64::from_str_radix(&text[2..], 16).ok(),
        _ => text.parse().ok(),
    }
}
