//! Prints the error that ends a command.

pub use engine::exit::{Exit, explain};
use miette::{GraphicalReportHandler, GraphicalTheme};
use sweeps::RecipeError;

use crate::output::say;

/// Prints an error to stderr, and returns the exit status for it.
pub fn report(error: &anyhow::Error) -> Exit {
    match error.downcast_ref::<RecipeError>() {
        Some(error) => say(with_source_excerpt(error).trim_end()),
        None => say(&format!("error: {}", explain(error))),
    }
    Exit::for_error(error)
}

/// Formats a recipe error with the lines of the recipe that it points at.
fn with_source_excerpt(error: &RecipeError) -> String {
    let handler = GraphicalReportHandler::new_themed(GraphicalTheme::unicode_nocolor());
    let mut text = String::new();
    match handler
        .with_wrap_lines(false)
        .render_report(&mut text, error)
    {
        Ok(()) => text,
        Err(_) => error.to_string(),
    }
}
