//! Help texts with examples, and shell completions. Neither shows the internal subcommands.

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use results::columns::grid;

use super::Cli;
use crate::built_in::RECIPES;

/// Example arguments of `orch`, each with a comment. A subcommand's help shows those that start
/// with its name.
#[rustfmt::skip]
const EXAMPLES: &[(&str, &str)] = &[
    ("sweep demo", "Table 1 on synthetic data: no download, no GPU"),
    ("sweep table1 --dry-run", "what would run, and which files are missing"),
    ("sweep table1 --only CoVeR --set epochs=1", "a smoke test"),
    ("sweep table1 --set 'seed+=[47]'", "one more seed"),
    ("sweep mine.toml --devices 0,2 --detach", "your recipe, in the background"),
    ("resume", "the latest sweep"),
    ("resume table1 --devices 1", "on another GPU"),
    ("status", "the latest sweep, and a list of all"),
    ("status table1 --watch", "until it ends"),
    ("results table1 --against LLM-Fusion", "differences and paired tests"),
    ("results table1 --where dataset=mosi --format latex", "one corpus, for a paper"),
    ("report table1 --out table1.html", "a page that needs no network"),
    ("show 8be2d4", "a job from `orch status --jobs`"),
    ("logs -f", "follow a running job of the latest sweep"),
    ("logs 8be2d4", "one job"),
    ("cancel", "the latest sweep, once its jobs have saved"),
    ("cancel 8be2d4 --now", "kill one job"),
    ("retry table1", "all of its failed jobs"),
    ("devices", "what each GPU is doing"),
    ("devices add 2,3", "give running sweeps two more GPUs"),
    ("devices remove 1 --now", "free a GPU at once"),
    ("gc", "list only"),
    ("gc --forget demo --yes", "delete a sweep and its results"),
    ("eval runs/mosi/cover_s42 --tau-test 0.3", "a folder, with robust mode"),
    ("eval Bluexxx/CoVeR/mosi/cover_s42", "the authors' run, from the hub"),
    ("wandb sync table1 --wandb my-project", "upload what is missing"),
    ("wandb export table1 --out offline", "for `wandb sync offline/*`"),
    ("score mrbench-a --items mosi_test.jsonl mine.jsonl", "Cons, Conf and ShortErr"),
    ("score mrbench-h --items test.jsonl *.jsonl --format md", "pooled over the files"),
    ("export table1 --out runs", "then `orch eval runs/mosi/cover_default_s42`"),
    ("bench --layers 2 --batch 4", "quick enough for a CPU"),
    ("bench --device cuda --method llm_fusion", "at full size"),
    ("doctor", "this machine"),
    ("doctor table1", "and what this recipe needs"),
    ("init", "then edit recipes/table1.toml"),
    ("schema > schema.json", "then start a recipe with `#:schema ./schema.json`"),
    ("completions bash > ~/.local/share/bash-completion/completions/orch", ""),
    ("completions zsh > ~/.zfunc/_orch", ""),
    ("completions fish > ~/.config/fish/completions/orch.fish", ""),
];

/// What the examples say in place of the paper's names in a build without the paper. The
/// replacements are applied in order.
const WITHOUT_PAPER: &[(&str, &str)] = &[
    (
        "Table 1 on synthetic data: no download, no GPU",
        "run the recipe mine.toml",
    ),
    ("then edit recipes/table1.toml", "write recipes/schema.json"),
    ("demo", "mine"),
    ("table1", "mine"),
    ("CoVeR", "ours"),
    ("LLM-Fusion", "baseline"),
    ("mosi", "cifar10"),
];

/// The command line without its hidden subcommands, and with examples for the others.
pub fn public_command() -> Command {
    let all = Cli::command();
    let public = all
        .get_subcommands()
        .filter(|command| !command.is_hide_set());
    let recipes = Vec::from_iter(RECIPES.names()).join(", ");
    let mut orch = Command::new("orch")
        .version(env!("CARGO_PKG_VERSION"))
        .about(all.get_about().cloned().unwrap_or_default())
        .args(all.get_arguments())
        .subcommands(public)
        .subcommand_required(true)
        .arg_required_else_help(true);
    if !recipes.is_empty() {
        orch = orch.after_help(format!(
            "Start with: orch sweep demo\nBuilt-in recipes: {recipes}"
        ));
    }
    with_examples(orch, "")
}

/// The completion script for a shell. It is built in memory, because the generator panics if a
/// write fails.
pub fn completions(shell: Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut public_command(), "orch", &mut script);
    script
}

/// Adds the examples to each subcommand of `command`. `path` is the words that select `command`.
fn with_examples(command: Command, path: &str) -> Command {
    command.mut_subcommands(|command| {
        let path = format!("{path}{} ", command.get_name());
        let examples = EXAMPLES
            .iter()
            .filter(|(line, _)| format!("{line} ").starts_with(&path));
        let row = |(line, about): &(&str, &str)| {
            let comment = (!about.is_empty()).then(|| format!("# {about}"));
            let mut cells = vec![format!("  orch {line}"), comment.unwrap_or_default()];
            if !cfg!(feature = "paper") {
                for (name, replacement) in WITHOUT_PAPER {
                    for cell in &mut cells {
                        *cell = cell.replace(name, replacement);
                    }
                }
            }
            cells
        };
        let text = format!("Examples:\n{}", grid(examples.map(row)));
        with_examples(command.after_help(text), &path)
    })
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    #[test]
    #[cfg_attr(not(feature = "paper"), ignore = "needs the feature paper")]
    fn every_example_parses() {
        for (line, _) in EXAMPLES {
            let words = line.split(' ').take_while(|word| *word != ">");
            let parsed = Cli::try_parse_from(["orch"].into_iter().chain(words));
            assert!(parsed.is_ok(), "{line}: {parsed:?}");
        }
    }

    #[test]
    fn every_command_has_an_example() {
        let orch = public_command();
        let public = orch.get_subcommands();
        for command in public.flat_map(|command| command.get_subcommands().chain([command])) {
            let help = command.get_after_help().unwrap().to_string();
            assert!(help.contains("  orch "), "{}", command.get_name());
        }
    }
}
