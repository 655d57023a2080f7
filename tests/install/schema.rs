//! The recipes' JSON Schema, checked with taplo, the validator that editors use.

use crate::project::{Project, require_program};

/// Valid recipes. The test puts a line that names a dataset before each.
const VALID: &[&str] = &[
    "params.lr = '1e-4'\nparams.epochs = 30.0\nparams.batch = 1e2",
    "matrix.method = ['TFR-Net', 'CoVeR']\nmatrix.seed = 1",
    "matrix.'lora_r,lr' = [[8, 1e-4], [16, 2e-4]]",
    "variant = { label = 2, gate = false, resources.timeout = '6h' }",
    "when = [{ match.seed = [42], set = { epochs = 1, resources.gpus = 0 } }]",
    "select = [{ search.tau = [0.2, 0.3], seeds = 42, metric = 'valid.Corr' }]",
    "devices = [0, 2]\nslurm = { time = 90, flags = ['--qos=high'] }\ndata.mosi = 'a.pkl'",
    "slurm = { cpus = 8.0, max_queued = 1e3, setup = 'module load cuda', flags = '--qos=high' }",
    "command = { run = ['true'], inputs = [] }\nparams = { epochs = 0, opt.beta = 1 }\nreport.metrics = 'loss'",
    "variant = [{ label = 'a', own = 1, command = { run = 'true', inputs = [] } }]",
    "extends = 'program.toml'\nparams.own = 1",
];

/// Invalid recipes, which get the same first line.
const INVALID: &[&str] = &[
    "matrx.seed = [1]",
    "params.lrate = 0.1",
    "params.lr = 0",
    "params.lr = 'fast'",
    "params.lr = [0.1, 0.2]",
    "params.epochs = 1.5",
    "params.ema = 1",
    "params.gate = 'maybe'",
    "matrix.method = ['cover', 'covr']",
    "extends = 'table1'\nmatrix.sed = [1]",
    "variant = [{ method = 'cover' }]",
    "variant = [{ label = 'a', dataset = 'mosy' }]",
    "variant = [{ label = 'a', matrix.tau = [2] }]",
    "when = [{ set.epochs = 1 }]",
    "when = [{ match.seed = 1, skipp = true }]",
    "select = [{ search.tau = [0.2, 0.3], metric = 'Avg.Corr' }]",
    "report.metrics = ['Avg.Cor']",
    "report.columns = 'datset'",
    "resources.gpu_memory = 8",
    "resources.gpus = -1",
    "command = { run = ['true'], input = [] }",
    "slurm.partiton = 'gpu'",
    "slurm.cpus = 0",
    "slurm.setup = 1",
    "wandb.key = 'k'",
    "jobs = 2",
];

/// Runs taplo on `files`. Returns whether they pass, and what taplo prints.
fn lint(project: &Project, files: &str) -> (bool, String) {
    let output = project
        .spawn(project.program("taplo").args(["lint", files]))
        .end();
    (output.status == Some(0), output.stderr)
}

#[test]
#[ignore = "needs taplo"]
fn every_shipped_recipe_passes() {
    require_program("taplo");
    let project = Project::empty();
    let count = project.run("init", 0).stdout.matches(".toml").count();
    let (passes, printed) = lint(&project, "recipes/*.toml");
    assert!(
        passes && printed.contains(&format!("total={count}")),
        "{printed}"
    );

    let misspelt = project.read("recipes/demo.toml").replace("frames", "frame");
    project.write("recipes/demo.toml", &misspelt);
    let (passes, printed) = lint(&project, "recipes/*.toml");
    assert!(!passes && printed.contains("'frame'"), "{printed}");
}

#[test]
#[ignore = "needs taplo"]
fn the_schema_and_the_planner_agree() {
    require_program("taplo");
    let project = Project::empty();
    project.write("schema.json", &project.run("schema", 0).stdout);
    project.write("program.toml", "command = { run = ['true'], inputs = [] }");
    for (cases, is_valid) in [(VALID, true), (INVALID, false)] {
        for case in cases {
            project.write(
                "r.toml",
                &format!("#:schema ./schema.json\nmatrix.dataset = 'CMU-MOSI'\n{case}"),
            );
            let (passes, printed) = lint(&project, "r.toml");
            assert!(
                passes == is_valid && !printed.contains("syntax"),
                "{case}\n{printed}"
            );
            let planned = project.start("sweep r.toml --dry-run").end();
            assert_eq!(
                planned.status == Some(0),
                is_valid,
                "{case}\n{}",
                planned.stderr
            );
        }
    }
}
