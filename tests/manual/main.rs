//! Runs the examples of README.md and docs/, each page from top to bottom in an empty folder.
//!
//! | Block | |
//! |---|---|
//! | `sh` | Is run by bash |
//! | `toml` | Is planned, and checked against the schema. `# orch.toml` is read as settings |
//! | `json` | Is parsed |
//! | One whose first line is like `# train.py` | Is saved under that name |
//! | After `<!-- needs: gpu, corpus -->` | Is not run: its sweeps are planned, and other commands' flags checked |
//! | After `<!-- extends: table1 -->` | Is part of a recipe, and is planned on top of that one |

mod page;
// Public, so that the parts that only the pool's tests use are not dead code here.
#[path = "../pool/project/mod.rs"]
pub mod project;

use std::path::{Path, PathBuf};
use std::{env, fs, thread};

use page::{Block, Page};
use project::{ORCH, Project, require_program};

/// The reasons for which an example may go without being run.
const NEEDS: [&str; 5] = ["gpu", "corpus", "cluster", "server", "cargo"];

/// Makes `orch` check its arguments and no more.
const DRY_RUN_WRAPPER: &str = r#"orch() {
    case " $* " in
        *" --dry-run "*) command orch "$@" ;;
        " sweep "*) command orch "$@" --dry-run ;;
        *) command orch "$@" --help ;;
    esac
}"#;

type CheckResult = Result<(), String>;

fn pages() -> Vec<(PathBuf, Page)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
    let docs = fs::read_dir(root.join("docs"))
        .unwrap()
        .map(|entry| entry.unwrap().path());
    let files = docs.filter(|path| path.extension().is_some_and(|end| end == "md"));
    let read = |path: PathBuf| {
        (
            path.clone(),
            Page::parse(&fs::read_to_string(path).unwrap()),
        )
    };
    files.chain([root.join("README.md")]).map(read).collect()
}

fn bash(project: &Project, script: &str) -> CheckResult {
    let path = env::var_os("PATH").unwrap();
    let folders = Path::new(ORCH).parent().map(Path::to_owned).into_iter();
    let path = env::join_paths(folders.chain(env::split_paths(&path))).unwrap();
    fs::create_dir_all(project.path("home")).unwrap();
    let mut bash = project.program("bash");
    let output = bash
        .env("PATH", path)
        .args(["-exo", "pipefail", "-c", script])
        .output()
        .unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr).into_owned();
    output.status.success().then_some(()).ok_or(stderr)
}

fn commands(block: &Block) -> Vec<&str> {
    let lines = block.text.lines();
    lines.filter(|line| line.starts_with("orch ")).collect()
}

/// A `toml` block as a whole recipe.
fn recipe_text(block: &Block) -> String {
    match block.mark("extends") {
        Some(parent) => format!("extends = {parent:?}\n{}", block.text),
        None => block.text.clone(),
    }
}

fn check_recipe(project: &Project, block: &Block) -> CheckResult {
    let name = block.file_name().unwrap_or("example.toml");
    project.write(name, &recipe_text(block));
    bash(project, &format!("orch sweep {name} --dry-run"))
}

fn check(project: &Project, block: &Block) -> CheckResult {
    let needs = block.mark("needs");
    let mut reasons = needs.iter().flat_map(|needs| needs.split(", "));
    if let Some(reason) = reasons.find(|reason| !NEEDS.contains(reason)) {
        return Err(format!("`{reason}` is not one of {NEEDS:?}"));
    }
    match (&*block.language, block.file_name()) {
        ("sh", _) if needs.is_some() => bash(
            project,
            &format!("{DRY_RUN_WRAPPER}\n{}", commands(block).join("\n")),
        ),
        ("sh", _) => bash(project, &block.text),
        // The file gets a folder of its own, or its settings would apply to the rest of the page.
        ("toml", Some(name @ "orch.toml")) => {
            let separate = Project::empty();
            separate.write(name, &block.text);
            bash(&separate, "orch sweep demo --dry-run")
        }
        ("toml", _) => check_recipe(project, block),
        ("json", _) => {
            (block.text.parse::<serde_json::Value>().map(drop)).map_err(|error| error.to_string())
        }
        (_, Some(name)) => {
            project.write(name, &block.text);
            Ok(())
        }
        _ if commands(block).is_empty() => Ok(()),
        _ => Err("commands belong in an `sh` block".into()),
    }
}

/// The first failure, since later examples may build on earlier ones.
fn check_page(page: &Page) -> CheckResult {
    let project = Project::empty();
    for block in &page.blocks {
        check(&project, block).map_err(|stderr| format!("{}\n{stderr}", block.line))?;
    }
    Ok(())
}

#[test]
fn every_example_works() {
    let pages = pages();
    let failures: String = thread::scope(|scope| {
        let readers = Vec::from_iter(pages.iter().map(|(path, page)| {
            scope.spawn(move || {
                check_page(page).map_err(|stderr| format!("{}:{stderr}\n", path.display()))
            })
        }));
        readers
            .into_iter()
            .filter_map(|reader| reader.join().unwrap().err())
            .collect()
    });
    assert!(failures.is_empty(), "{failures}");
}

#[test]
#[ignore = "needs taplo"]
fn every_recipe_matches_the_schema() {
    require_program("taplo");
    let project = Project::empty();
    project.write("schema.json", &project.run("schema", 0).stdout);
    for (path, page) in pages() {
        for block in &page.blocks {
            if block.language != "toml" || block.file_name() == Some("orch.toml") {
                continue;
            }
            let text = format!("#:schema ./schema.json\n{}", recipe_text(block));
            project.write("example.toml", &text);
            if let Err(output) = bash(&project, "taplo lint example.toml") {
                panic!("{}:{}\n{output}", path.display(), block.line);
            }
        }
    }
}

#[test]
fn a_wrong_example_is_noticed() {
    for wrong in [
        "```sh\norch sweep tabel1 | head\necho done\n```",
        "<!-- needs: gpu -->\n```sh\norch sweep table1 --set lrate=1\n```",
        "<!-- needs: gpu -->\n```sh\norch results --versus CoVeR\n```",
        "<!-- needs: luck -->\n```sh\nfalse\n```",
        "<!-- needs: gpu -->\n\nProse.\n\n```sh\nfalse\n```",
        "<!-- extends: table1 -->\n```toml\n[params]\nlrate = 1\n```",
        "```toml\n# orch.toml\njob = 2\n```",
        "```\norch status\n```",
    ] {
        assert!(check_page(&Page::parse(wrong)).is_err(), "{wrong}");
    }
}

#[test]
fn every_link_within_the_manual_leads_somewhere() {
    let mut broken = Vec::new();
    for (path, page) in pages() {
        for link in page.links.iter().filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            let anchors = || Page::parse(&fs::read_to_string(&target).unwrap()).anchors;
            if !target.exists() || !anchor.is_empty() && !anchors().iter().any(|own| own == anchor)
            {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
