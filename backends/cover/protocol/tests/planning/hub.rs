//! Planning with a backbone from a mock hub, and downloading it.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use sweeps::{Diagnostic, Overrides, Plan, Recipe, Workload};

use crate::{Project, assert_mentions, golden, ids};

const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";
const RECIPE: &str = "dataset = 'demo';backbone = 'org/tiny'";
const WEIGHTS: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";

/// A hub on loopback with the one model `org/tiny`, which it serves only with its token.
#[derive(Default)]
struct MockHub {
    files: BTreeMap<String, Vec<u8>>,
    /// The byte offsets at which the next downloads of the weights break off, in reverse order.
    disconnect_at: Vec<usize>,
    ignores_ranges: bool,
    /// The byte from which each transfer of the weights has started.
    starts: Vec<usize>,
    requests: Vec<String>,
}

impl MockHub {
    fn respond(&mut self, mut stream: TcpStream) {
        let lines = BufReader::new(&stream).lines().map(Result::unwrap);
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let [method, path, _] = head[0].split(' ').collect::<Vec<_>>()[..] else {
            panic!("{head:?}")
        };
        self.requests.push(path.into());
        let name = path.rsplit('/').next().unwrap();
        let range = |line: &String| {
            line.strip_prefix("range: bytes=")?
                .strip_suffix('-')?
                .parse()
                .ok()
        };
        let from = head.iter().find_map(range).filter(|_| !self.ignores_ranges);
        let stored = path.starts_with("/storage/");
        let (status, body) = match self.files.get(name) {
            Some(file) if stored => match (from, file.len()) {
                (None, _) => ("200 OK".into(), &file[..]),
                (Some(from), size) if from >= size => ("416 Range Not Satisfiable".into(), &[][..]),
                (Some(from), size) => (
                    format!(
                        "206 Partial Content\r\ncontent-range: bytes {from}-{}/{size}",
                        size - 1
                    ),
                    &file[from..],
                ),
            },
            _ if !head.iter().any(|line| line.ends_with("Bearer open")) => {
                ("401 Unauthorized".into(), &[][..])
            }
            Some(_) if path.starts_with("/org/tiny/resolve/") => (
                format!(
                    "307 Temporary Redirect\r\nx-repo-commit: {COMMIT}\r\nlocation: /storage/{name}"
                ),
                &[][..],
            ),
            _ => ("404 Not Found".into(), &[][..]),
        };
        // Write the head in one call, because a client may hang up as soon as it has read a
        // redirect.
        let head = format!(
            "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n",
            body.len()
        );
        stream.write_all(head.as_bytes()).unwrap();
        if method == "GET" {
            let start = from.unwrap_or(0);
            let mut sent = body.len();
            if stored && name == WEIGHTS {
                self.starts.push(start);
                sent = self.disconnect_at.pop().map_or(sent, |cut| cut - start);
            }
            stream.write_all(&body[..sent]).unwrap();
        }
    }
}

fn project_with_hub() -> (Project, Arc<Mutex<MockHub>>) {
    let names = ["config.json", "tokenizer.json", "model.safetensors"];
    let files = names.map(|name| {
        (
            name.into(),
            fs::read(golden("backbones/qwen3").join(name)).unwrap(),
        )
    });
    let mock = Arc::new(Mutex::new(MockHub {
        files: files.into(),
        ..MockHub::default()
    }));
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let mut project = Project {
        dry_run: false,
        ..Project::new()
    };
    let endpoint = format!("http://{}/", listener.local_addr().unwrap());
    project.variables.extend([
        ("HF_ENDPOINT", endpoint),
        ("HF_HUB_OFFLINE", "0".into()),
        ("HF_TOKEN", "open".into()),
    ]);
    let served = mock.clone();
    std::thread::spawn(move || {
        for stream in listener.incoming() {
            served.lock().unwrap().respond(stream.unwrap());
        }
    });
    (project, mock)
}

fn fetch(project: &Project, plan: &Plan) -> Result<PathBuf, Diagnostic> {
    project
        .planner()
        .fetch(&plan.graph.inputs[0], &mut |_| {})?;
    Ok(plan.graph.inputs[0].resolve(&project.planner(), &project.context())?)
}

fn asked_for_weights(mock: &Mutex<MockHub>) -> bool {
    mock.lock()
        .unwrap()
        .requests
        .iter()
        .any(|path| path.contains("safetensors"))
}

#[test]
fn a_model_is_pinned_then_fetched_and_then_needs_no_hub() {
    let (mut project, mock) = project_with_hub();
    let plan = project.plan(RECIPE).unwrap();
    assert!(plan.preview.downloads.is_empty() && !asked_for_weights(&mock));
    let folder = fetch(&project, &plan).unwrap();
    let cached = project.path("hf/hub/models--org--tiny");
    assert_eq!(folder, cached.join("snapshots").join(COMMIT));
    assert_eq!(
        fs::read_to_string(cached.join("refs/main")).unwrap(),
        COMMIT
    );
    assert_eq!(
        fs::read(folder.join("model.safetensors")).unwrap(),
        mock.lock().unwrap().files["model.safetensors"]
    );

    mock.lock().unwrap().requests.clear();
    assert_eq!(project.plan(RECIPE).unwrap(), plan);
    assert_eq!(
        ids(&project
            .plan(&RECIPE.replace("tiny", &format!("tiny@{COMMIT}")))
            .unwrap()),
        ids(&plan)
    );
    assert_eq!(fetch(&project, &plan).unwrap(), folder);
    assert!(mock.lock().unwrap().requests.is_empty());

    project.variables.insert(
        "HF_HUB_CACHE",
        project.path("other host").display().to_string(),
    );
    assert!(
        fetch(&project, &plan)
            .unwrap()
            .starts_with(project.path("other host"))
    );
    assert!(
        !mock
            .lock()
            .unwrap()
            .requests
            .iter()
            .any(|path| path.contains("/main/"))
    );
}

#[test]
fn no_request_is_sent_in_a_dry_run_offline_or_while_a_corpus_is_missing() {
    let (mut project, mock) = project_with_hub();
    assert_eq!(
        project
            .plan(&RECIPE.replace("demo", "mosi"))
            .unwrap()
            .preview
            .missing
            .len(),
        1
    );
    project.dry_run = true;
    assert_eq!(
        project.plan(RECIPE).unwrap().preview.downloads,
        ["org/tiny"]
    );
    project.dry_run = false;
    project.variables.insert("HF_HUB_OFFLINE", "TRUE".into());
    project.assert_rejects(RECIPE, "HF_HUB_OFFLINE is set");
    assert!(mock.lock().unwrap().requests.is_empty() && !project.path("hf").exists());
}

#[test]
fn an_unusable_model_is_refused_before_its_weights() {
    let (project, mock) = project_with_hub();
    project.assert_rejects(
        &format!("{RECIPE};mode = 'steering'"),
        "4 layers or more, not 3",
    );
    mock.lock()
        .unwrap()
        .files
        .insert("config.json".into(), br#"{"model_type": "gpt2"}"#.into());
    fs::remove_dir_all(project.path("hf")).unwrap();
    project.assert_rejects(RECIPE, "model_type `gpt2` is not supported");
    assert!(!asked_for_weights(&mock));
}

#[test]
fn a_wrong_name_or_token_is_explained() {
    let (mut project, _mock) = project_with_hub();
    project.assert_rejects(
        &RECIPE.replace("tiny", "huge"),
        "`org/huge`: the hub has no such model",
    );
    project.variables.remove("HF_TOKEN");
    project.assert_rejects(RECIPE, "set HF_TOKEN");
}

#[test]
fn a_broken_transfer_is_continued_at_once_or_by_the_next_sweep() {
    for (ignores_ranges, starts) in [(false, [0, 1000, 3000, 3000]), (true, [0; 4])] {
        let (project, mock) = project_with_hub();
        let plan = project.plan(RECIPE).unwrap();
        let weights = plan.graph.inputs[0].path.join(WEIGHTS);
        mock.lock().unwrap().ignores_ranges = ignores_ranges;
        // The client gives up when a transfer gets no further than the one before.
        mock.lock().unwrap().disconnect_at = vec![3000, 3000, 1000];
        assert_mentions(fetch(&project, &plan), "cannot download model.safetensors");
        assert!(!weights.exists());
        fetch(&project, &plan).unwrap();
        let mock = mock.lock().unwrap();
        assert_eq!(mock.starts, starts);
        assert!(fs::read(weights).unwrap() == mock.files[WEIGHTS]);
    }
}

#[test]
fn a_wrong_or_overlong_partial_file_is_discarded() {
    let (project, mock) = project_with_hub();
    let plan = project.plan(RECIPE).unwrap();
    let partial = format!("hf/hub/models--org--tiny/blobs/{COMMIT}--{WEIGHTS}.incomplete");
    project.write(&partial, "<html>Try again later");
    assert_mentions(fetch(&project, &plan), "HTML page");
    assert!(!project.path(&partial).exists());
    let weights = mock.lock().unwrap().files[WEIGHTS].clone();
    project.write(&partial, [&weights[..], b"more"].concat());
    assert!(fs::read(fetch(&project, &plan).unwrap().join(WEIGHTS)).unwrap() == weights);
}

#[test]
fn shards_are_fetched_but_only_into_their_folder() {
    let fetch_shards = |second: &str| {
        let (project, mock) = project_with_hub();
        let mut served = mock.lock().unwrap();
        let weights = served.files.remove("model.safetensors").unwrap();
        let index = serde_json::json!({ "weight_map": { "x": "a.safetensors", "y": second, "z": "a.safetensors" } });
        served.files.extend([
            ("a.safetensors".into(), weights.clone()),
            ("b.safetensors".into(), weights),
            (INDEX.into(), index.to_string().into()),
        ]);
        drop(served);
        let folder = fetch(&project, &project.plan(RECIPE).unwrap());
        folder.map(|folder| {
            formats::backbone::weight_files(&folder)
                .unwrap()
                .iter()
                .filter(|file| file.is_file())
                .count()
        })
    };
    assert_eq!(fetch_shards("b.safetensors"), Ok(2));
    assert_mentions(
        fetch_shards("../b.safetensors"),
        "not a safetensors file beside it",
    );
}

#[test]
fn a_stored_commit_keeps_job_ids_even_when_the_cache_has_lost_it() {
    let (mut project, mock) = project_with_hub();
    let first = project.plan(RECIPE).unwrap();
    fs::remove_dir_all(project.path("hf")).unwrap();
    mock.lock().unwrap().requests.clear();
    for dry_run in [true, false] {
        project.dry_run = dry_run;
        let mut planner = project
            .planner()
            .with_stored_commits(|_| Some(COMMIT.into()));
        let recipe = Recipe::load(&project.path("r.toml")).unwrap();
        let plan = sweeps::plan(
            &recipe,
            &Overrides::default(),
            &mut planner,
            &project.context(),
        )
        .unwrap();
        assert_eq!(ids(&plan), ids(&first));
        assert_eq!(plan.preview.downloads.len(), usize::from(dry_run));
    }
    assert!(mock.lock().unwrap().requests[0].contains(COMMIT));
}
