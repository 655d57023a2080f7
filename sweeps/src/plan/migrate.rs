//! Recovers the templates of jobs that an earlier release stored with only their command lines.
//!
//! Only `{{seed}}` is recovered, because only the seed is ever substituted again. A recovered
//! template always expands to the stored command line, so a wrong guess cannot change what runs.

use std::collections::HashMap;

use crate::{Argument, Params, SEED, Template};

/// A job's command line, and the parameters that were substituted into it.
#[derive(Clone, Copy)]
pub(crate) struct ExpandedCommand<'a> {
    pub argv: &'a [String],
    pub params: &'a Params,
}

impl ExpandedCommand<'_> {
    /// The seed as an argument would show it. Empty if there is none.
    fn seed(&self) -> String {
        let seed = self.params.get(SEED);
        seed.map(ToString::to_string).unwrap_or_default()
    }
}

/// Recovers the template of each command of a plan. The commands are in the plan's order.
pub(crate) fn recover_templates(commands: &[ExpandedCommand]) -> Vec<Template> {
    // A command's siblings are the previous and the next one with the same parameters but the seed.
    let mut siblings = vec![[None, None]; commands.len()];
    let mut latest = HashMap::new();
    for (position, command) in commands.iter().enumerate() {
        let params = command.params.iter();
        let seedless: Vec<_> = params.filter(|(key, _)| key.as_ref() != SEED).collect();
        if let Some(previous) = latest.insert(seedless, position) {
            siblings[position][0] = Some(commands[previous]);
            siblings[previous][1] = Some(*command);
        }
    }
    let commands = commands.iter().zip(siblings);
    commands
        .map(|(command, siblings)| recover_template(*command, siblings.into_iter().flatten()))
        .collect()
}

/// Recovers one template. The seed stood where the command differs from a sibling that has another
/// seed; without such a sibling, its places are guessed from the text.
pub(crate) fn recover_template<'a>(
    command: ExpandedCommand,
    siblings: impl IntoIterator<Item = ExpandedCommand<'a>>,
) -> Template {
    let seed = command.seed();
    let offsets = siblings
        .into_iter()
        .find_map(|sibling| compare_commands(command.argv, &seed, sibling))
        .unwrap_or_else(|| guess_offsets(command.argv, &seed));
    let with_placeholders = |(text, offsets): (&String, Vec<usize>)| {
        let mut argument = Argument::default();
        let mut start = 0;
        for offset in offsets {
            argument.push_text(&text[start..offset]);
            argument.push_placeholder(SEED);
            start = offset + seed.len();
        }
        argument.push_text(&text[start..]);
        argument
    };
    command
        .argv
        .iter()
        .zip(offsets)
        .map(with_placeholders)
        .collect()
}

/// The seed's byte offsets in each argument, if the sibling's command differs only by its seed.
fn compare_commands(
    argv: &[String],
    seed: &str,
    sibling: ExpandedCommand,
) -> Option<Vec<Vec<usize>>> {
    let other_seed = sibling.seed();
    if seed.is_empty() || seed == other_seed || argv.len() != sibling.argv.len() {
        return None;
    }
    let pairs = argv.iter().zip(sibling.argv);
    pairs
        .map(|(a, b)| compare_arguments(a, b, seed, &other_seed))
        .collect()
}

/// The offsets in `a` at which replacing `seed_a` by `seed_b` gives `b`, if there are such.
fn compare_arguments(a: &str, b: &str, seed_a: &str, seed_b: &str) -> Option<Vec<usize>> {
    if a == b {
        return Some(Vec::new());
    }
    let common_prefix = a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count();
    (0..=common_prefix).find_map(|offset| {
        let rest_a = a.get(offset..)?.strip_prefix(seed_a)?;
        let rest_b = b.get(offset..)?.strip_prefix(seed_b)?;
        let later = compare_arguments(rest_a, rest_b, seed_a, seed_b)?;
        let later = later.iter().map(|later| offset + seed_a.len() + later);
        Some(std::iter::once(offset).chain(later).collect())
    })
}

/// The offsets in each argument at which the seed is a number by itself. If an option such as
/// `--seed` has that value, the same value of another option is taken for a coincidence.
fn guess_offsets(argv: &[String], seed: &str) -> Vec<Vec<usize>> {
    // The name of the option whose whole value is the seed, as in `--name 1` or `name=1`.
    let option = |position: usize| match argv[position].strip_suffix(seed)? {
        "" => argv[..position]
            .last()
            .filter(|name| name.starts_with('-'))
            .map(String::as_str),
        prefix => prefix.strip_suffix('='),
    };
    let names_seed = |option: &str| option.to_lowercase().contains(SEED);
    let has_seed_option = (0..argv.len()).filter_map(option).any(names_seed);
    let offsets = |(position, text): (usize, &String)| {
        if seed.is_empty() || has_seed_option && option(position).is_some_and(|o| !names_seed(o)) {
            return Vec::new();
        }
        let found = text.match_indices(seed).map(|(offset, _)| offset);
        found
            .filter(|&offset| {
                !continues_number(text[..offset].chars().rev())
                    && !continues_number(text[offset + seed.len()..].chars())
            })
            .collect()
    };
    argv.iter().enumerate().map(offsets).collect()
}

/// Whether the characters beside a number, nearest first, are more digits of that number.
fn continues_number(mut beside: impl Iterator<Item = char>) -> bool {
    match beside.next() {
        Some('.') => beside.next().is_some_and(|c| c.is_ascii_digit()),
        next => next.is_some_and(|c| c.is_ascii_digit()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Value;

    /// The templates recovered from a plan with these seeds and command lines.
    fn recover(jobs: &[(i64, &str)]) -> Vec<String> {
        let parse = |&(seed, line): &(i64, &str)| {
            let argv: Vec<String> = line.split(' ').map(String::from).collect();
            (argv, Params::from([(SEED.into(), Value::Int(seed))]))
        };
        let jobs: Vec<_> = jobs.iter().map(parse).collect();
        let commands = jobs
            .iter()
            .map(|(argv, params)| ExpandedCommand { argv, params });
        let templates = recover_templates(&Vec::from_iter(commands));
        for (template, (argv, params)) in templates.iter().zip(&jobs) {
            assert_eq!(&template.expand(params), argv);
        }
        let unexpanded = |template: &Template| template.expand(&Params::new()).join(" ");
        templates.iter().map(unexpanded).collect()
    }

    #[test]
    fn an_argument_may_hold_the_seeds_digits_elsewhere() {
        assert!(compare_arguments("lr0.1-s1", "lr0.1-s12", "1", "12").is_some());
        assert!(compare_arguments("lr0.1-s1", "lr0.3-s12", "1", "12").is_none());
    }

    #[test]
    fn another_seed_of_the_plan_shows_where_the_seed_stood() {
        let jobs = [
            (0, "a 0 1 0 x0-0"),
            (1, "a 0 1 1 x1-1"),
            (0, "b 0"),
            (1, "b 0"),
        ];
        let a = "a 0 1 {{seed}} x{{seed}}-{{seed}}";
        assert_eq!(recover(&jobs), [a, a, "b 0", "b 0"]);
    }

    #[test]
    fn a_single_seed_is_found_by_its_text() {
        for (line, expected) in [
            (
                "p 1 resnet18 0.1 1.5 s1.pt",
                "p {{seed}} resnet18 0.1 1.5 s{{seed}}.pt",
            ),
            (
                "p --fold 1 --seed 1 run1",
                "p --fold 1 --seed {{seed}} run{{seed}}",
            ),
            ("p fold=1 rng.seed=1", "p fold=1 rng.seed={{seed}}"),
            ("p -s 1 {{x}}", "p -s {{seed}} {{x}}"),
        ] {
            assert_eq!(recover(&[(1, line)]), [expected]);
        }
    }
}
