//! Prints the error that ends a command, and picks its exit status.

pub use engine::exit::{Exit, explain, is_refusal, refusal, refuse};
use miette::{GraphicalReportHandler, GraphicalTheme};
use store::StoreError;
use sweeps::RecipeError;

use crate::output::say;

/// Prints an error, and gives the status that goes with it.
pub fn report(error: &anyhow::Error) -> Exit {
    if let Some(mistake) = error.downcast_ref::<RecipeError>() {
        let handler = GraphicalReportHandler::new_themed(GraphicalTheme::unicode_nocolor());
        let mut text = String::new();
        if handler
            .with_wrap_lines(false)
            .render_report(&mut text, mistake)
            .is_err()
        {
            text = mistake.to_string();
        }
        say(text.trim_end());
        return Exit::Refused;
    }
    say(&format!("error: {}", explain(error)));
    let wrong_store = matches!(
        error.downcast_ref(),
        Some(StoreError::Newer { .. } | StoreError::Foreign { .. } | StoreError::InUse(_))
    );
    if wrong_store || is_refusal(error) {
        Exit::Refused
    } else {
        Exit::Failed
    }
}
