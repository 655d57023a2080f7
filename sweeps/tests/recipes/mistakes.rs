//! The error message and location for each kind of invalid recipe or flag.

use crate::Project;

/// A recipe, and a part of the error with its hint. `;` stands for a line break.
const BAD_RECIPES: &[(&str, &str)] = &[
    ("[params];lr = ", "r.toml:2: not valid TOML"),
    (
        "[params];lr = 1;lr = 2",
        "r.toml:3: not valid TOML: duplicate key",
    ),
    (
        ";[matrx]",
        "r.toml:2: unknown key `matrx` at the top of the recipe;(hint: did you mean `matrix`?)",
    ),
    (
        "[params];;epoch = 1",
        "r.toml:3: unknown parameter `epoch`;(hint: did you mean `epochs`?)",
    ),
    ("[params];rl = 1", "did you mean `lr`?"),
    (
        "[matrix];lr = [;0.1,;'fast']",
        "r.toml:4: `lr` must be a number",
    ),
    ("[matrix];epochs = [;12,;13]", "r.toml:4: unlucky"),
    ("[matrix];seed = []", "r.toml:2: `seed` is an empty list"),
    (
        "[params];lr = nan",
        "r.toml:2: `lr` must be a finite number",
    ),
    ("[params];seed = 99999999999999999999", "too large"),
    ("[params];lr\u{a0}= 1", "(U+00A0): type it again"),
    ("[params];model = “deep”", "the line has `“`"),
    ("params = 3", "r.toml:1: `params` must be a table"),
    (
        "[matrix];'lr,epochs' = [[1, 2], [3]]",
        "must be lists of 2 values",
    ),
    (
        "[matrix];'lr,epochs' = [[1, 2]];lr = [1]",
        "r.toml:3: `lr` is given twice",
    ),
    ("[params];'lr,epochs' = [1, 2]", "only an axis"),
    ("[params];depth = 2", "r.toml:2: no run reads `depth`"),
    (
        "[[variant]];lr = 1",
        "r.toml:1: this variant has no `label`",
    ),
    (
        "[[variant]];label = 'a';[[variant]];label = 'a'",
        "r.toml:4: two variants have the label `a`",
    ),
    (
        "[[variant]];label = 'a';command = { run = ['x'] }",
        "has no `inputs`",
    ),
    (
        "[[variant]];label = 'Deep';[[when]];match = { label = 'deep' };skip = true",
        "r.toml:4: no row has the label `deep`;(hint: did you mean `Deep`?)",
    ),
    ("[[when]];skip = true", "has no `match`"),
    ("[[when]];match = {}", "needs `set`"),
    (
        "[[when]];match = { modle = 1 };skip = true",
        "did you mean `model`?",
    ),
    ("[[when]];match = {};skip = true", "has no runs"),
    (
        "[[when]];match = {};skip = true;set = { lr = 1 }",
        "cannot both",
    ),
    (
        "[matrix];model = ['linear', 'deep'];depth = [1, 2];[[when]];match = { depth = 2 };set = { lr = 1 }",
        "two different runs with one seed",
    ),
    (
        "[[select]];metric = 'x'",
        "r.toml:1: this `select` has no `search`",
    ),
    ("include = ['a.toml']", "r.toml:1: cannot read the recipe"),
    (
        "extends = 'r.toml'",
        "r.toml:1: `extends` goes round in a cycle: r.toml -> r.toml",
    ),
    (
        "extends = 'loop.toml'",
        "cycle: r.toml -> loop.toml -> r.toml",
    ),
    ("extends = 'gone.toml'", "r.toml:1: cannot read the recipe"),
    (
        "extends = 'base.toml';unset = ['matrix.sed']",
        "did you mean `matrix.seed`?",
    ),
    (
        "extends = 'typo.toml'",
        "typo.toml:2: unknown parameter `sed`",
    ),
    (
        "[report];column = 'lr'",
        "unknown key `column` in `report`;(hint: did you mean `columns`?)",
    ),
    ("[report];columns = 'corpu'", "did you mean `corpus`?"),
    (
        "[resources];gpus = -1",
        "r.toml:2: `gpus` must be a whole number",
    ),
    ("[resources];gpu_memory = 8", "with a unit"),
    (
        "[resources];cpus = 0",
        "`cpus` must be a whole number, 1 or more",
    ),
    (
        "[resources];memory = 32",
        "`memory` must be a size with a unit",
    ),
    ("[resources];timeout = 60", "with a unit"),
    ("[command];run = ['x']", "has no `inputs`"),
    ("[command];inputs = []", "has no `run`"),
    (
        "[command];inputs = [];run = 'python train.py'",
        "no shell splits it",
    ),
    (
        "[command];inputs = ['a**b'];run = ['x']",
        "r.toml:2: `a**b` is not a valid pattern",
    ),
    (
        "[params];seed = 1;[command];inputs = [];run = ['{{sed}}']",
        "r.toml:5: the recipe has no parameter `sed`;(hint: did you mean `seed`?)",
    ),
    (
        "[command];inputs = [];run = ['{{x}}'];[[variant]];label = 'a';x = 1;[[variant]];label = 'b'",
        "r.toml:8: the command uses `{{x}}`",
    ),
];

/// A flag, and a part of the error.
const BAD_FLAGS: &[(&str, &str)] = &[
    ("lr", "--set lr: expected KEY=VALUE"),
    ("lr=", "expected KEY=VALUE"),
    ("=1", "empty key"),
    ("lr=fast", "--set lr=fast: `lr` must be a number"),
    ("sed=1", "did you mean `seed`?"),
    ("seed=[]", "empty list"),
    ("corpus+=['a']", "no axis `corpus` to extend"),
    ("lr+=[3]", "does not match the axis `lr,cutoff`"),
    ("depth=2", "--set depth=2: no run reads `depth`"),
    ("epochs=5", "makes the rows `Short` and `Long` identical"),
    (
        "--only short",
        "no row has the label `short`;(hint: did you mean `Short`?)",
    ),
];

fn assert_refused(project: &Project, recipe: &str, flags: &[&str], expected: &str) {
    let Err(error) = project.plan(&recipe.replace(';', "\n"), flags) else {
        panic!("{recipe} {flags:?} was accepted");
    };
    let message = format!("{error:#}").replace('\n', ";");
    assert!(
        message.contains(expected),
        "{recipe} {flags:?} gave: {message}"
    );
}

#[test]
fn bad_recipes_are_refused_with_their_location() {
    let project = Project::new();
    project.write("loop.toml", "extends = './r.toml'");
    project.write("base.toml", "[matrix]\nseed = [1]");
    project.write("typo.toml", "[matrix]\nsed = [1]");
    for (recipe, expected) in BAD_RECIPES {
        assert_refused(&project, recipe, &[], expected);
    }
}

#[test]
fn bad_flags_are_refused() {
    let recipe = "[matrix];'lr,cutoff' = [1, 2];[[variant]];label = 'Short';[[variant]];label = 'Long';epochs = 99";
    for (flag, expected) in BAD_FLAGS {
        assert_refused(&Project::new(), recipe, &[flag], expected);
    }
}

#[test]
fn too_many_runs_are_refused_without_expanding_them() {
    let hundred = format!("{:?}", Vec::from_iter(0..100));
    let recipe = |axes: usize| {
        let axes: String = (0..axes)
            .map(|axis| format!("k{axis} = {hundred};"))
            .collect();
        format!("[command];run = ['x'];inputs = [];[matrix];{axes}")
    };
    assert_refused(
        &Project::new(),
        &recipe(4),
        &[],
        "100000000 runs, and the limit is 1000000",
    );
    assert_refused(
        &Project::new(),
        &recipe(40),
        &[],
        "runs, and the limit is 1000000",
    );
}

#[test]
fn each_limit_has_its_own_error() {
    let repeat = |count: usize, line: fn(usize) -> String| String::from_iter((0..count).map(line));
    let command = "[command];run = ['x'];inputs = [];";
    let thousand = format!("{:?}", Vec::from_iter(0..1000));
    let round = |_| "[[select]];metric = 'm';search = { lr = 1 };".into();
    let cases = [
        (
            format!("[params];range = {}{}", "[".repeat(17), "]".repeat(17)),
            "nest up to 16 deep",
        ),
        (
            format!("[params];{} = 1", "k".repeat(1001)),
            "up to 1000 bytes",
        ),
        (
            format!("[data];{}", repeat(1001, |n| format!("k{n} = 1;"))),
            "up to 1000 keys",
        ),
        (
            format!(
                "[params];{}",
                repeat(600, |n| format!("a.k{n} = 1;b.k{n} = 1;"))
            ),
            "up to 1000 keys",
        ),
        ("#".repeat((4 << 20) + 1), "larger than 4 MiB"),
        (repeat(21, round), "up to 20 rounds"),
        (
            format!(
                "{command}[matrix];a = {thousand};b = {thousand};[params];{}",
                repeat(30, |n| format!("k{n} = 1;"))
            ),
            "32000000 values in all its runs",
        ),
        (
            format!(
                "[matrix];epochs = {thousand};[[select]];metric = 'm';search = {{ lr = [1, 2] }};seeds = {thousand}"
            ),
            "2000000 runs",
        ),
    ];
    for (recipe, expected) in cases {
        assert_refused(&Project::new(), &recipe, &[], expected);
    }
}

#[test]
fn a_mistake_is_quoted_unless_its_file_has_a_huge_line() {
    for (items, is_quoted) in [(1, true), (10_000, false)] {
        let recipe = format!("[matrix]\nlr = [{}'fast']", "12345, ".repeat(items));
        let error = Project::new().plan(&recipe, &[]).unwrap_err();
        let mut shown = String::new();
        let handler = miette::GraphicalReportHandler::new();
        handler.render_report(&mut shown, &error).unwrap();
        assert!(shown.contains("r.toml:2"), "{shown}");
        assert_eq!(shown.contains("12345, "), is_quoted);
    }
}
