//! Run folders that orch writes, and those on a hub.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;

use serde_json::{Value, json};

use crate::eval::authors;
use crate::project::{Project, assert_has, read_tree};
use crate::support::{assert_same, mean, python_json, with_corpora};

const RECIPE: &str = r#"
params = { dataset = "mosi", preset = "default", backbone = "demo", epochs = 1, batch = 8, frames = 4 }
variant = [
    { label = "CoVeR", method = "cover" },
    { label = "No gate", method = "cover", gate = false, dataset = "demo", batch = 64 },
    { label = "Override", method = "llm_fusion", mode = "robust", tau_test = 0.02 },
    { label = "Faster", method = "llm_fusion", lr = 1e-2, norm_over = "observed" },
    { label = "Own", method = "learned_gate", dataset = "data/raw/SIMS/unaligned_39.pkl", label_range = [-1, 1] },
    { label = "Baseline", method = "misa" },
]
"#;

#[test]
fn eval_reads_an_export_back_to_the_tables_numbers() {
    let project = with_corpora(RECIPE);
    let cells = project.json("sweep r.toml");
    project.run("export --out first", 0);
    std::fs::rename(project.path("first"), project.path("out")).unwrap();
    for (label, run, flags, file, mode) in [
        ("CoVeR", "mosi/cover_default", "", "results", "accuracy"),
        (
            "No gate",
            "demo/cover_default_nogate",
            "",
            "results",
            "accuracy",
        ),
        (
            "Override",
            "mosi/llm_fusion_default",
            "--tau-test 0.02",
            "results_override",
            "robust",
        ),
        (
            "Faster",
            "mosi/llm_fusion_default_2",
            "",
            "results",
            "accuracy",
        ),
        ("Own", "custom/learned_gate", "", "results", "accuracy"),
        ("Baseline", "mosi/misa", "", "results", "accuracy"),
    ] {
        let found = project.stdout_json(&format!("eval out/{run}_s42 {flags}"));
        assert_same(
            run,
            &found,
            &python_json(&project.path(&format!("out/{run}_s42/{file}.json"))),
            1e-9,
        );
        for (metric, path) in [
            ("Avg.MAE", "/patterns/Avg/MAE"),
            ("Rate.Corr", "/rates/Rate/Corr"),
            ("Conf", "/mrbench_a/Conf"),
        ] {
            assert_same(
                label,
                found[mode].pointer(path).unwrap(),
                &json!(mean(&cells, label, metric)),
                1e-9,
            );
        }
    }
    let config = python_json(&project.path("out/mosi/llm_fusion_default_s42/config.json"));
    let theirs = python_json(&authors(
        "results/runs/mosi/llm_fusion_default_s42/config.json",
    ));
    for key in theirs.as_object().unwrap().keys() {
        assert!(config.get(key).is_some(), "{key}");
    }

    project.run("export --out out", 0);
    project.run("sweep r.toml --only CoVeR --set lr=0.5e-3", 0);
    assert_has(
        &project.run("export --out out", 2).stderr,
        &["cover_default_s42", "another run"],
    );
}

/// Serves the reference runs on loopback as the repository `org/runs`, and gives its address.
fn hub() -> String {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let lines = BufReader::new(&stream).lines().map_while(Result::ok);
            let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
            let path = head[0]
                .split(' ')
                .nth(1)
                .unwrap()
                .strip_prefix("/org/runs/resolve/");
            let file = path.and_then(|path| {
                std::fs::read(authors("results/runs").join(path.split_once('/')?.1)).ok()
            });
            let (status, body) = file.map_or((404, Vec::new()), |body| (200, body));
            let commit = "ab".repeat(20);
            let length = body.len();
            write!(stream, "HTTP/1.1 {status} -\r\nx-repo-commit: {commit}\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n").unwrap();
            if head[0].starts_with("GET") {
                stream.write_all(&body).unwrap();
            }
        }
    });
    address
}

#[test]
fn a_released_run_is_evaluated_by_its_hub_name_and_then_offline() {
    let project = Project::empty();
    let endpoint = hub();
    let eval = |name: &str, offline: &str, status| {
        let mut command = project.command(&format!("eval {name}"));
        command
            .current_dir(authors(""))
            .env("HF_ENDPOINT", &endpoint)
            .env("HF_HUB_OFFLINE", offline);
        project.spawn(&mut command).ends_with(status)
    };
    let name = "org/runs/sims/cover_s42";
    assert_has(&eval(name, "1", 2).stderr, &["no folder", "HF_HUB_OFFLINE"]);
    let wanted = python_json(&authors("results/runs/sims/cover_s42/results.json"));
    for offline in ["0", "1"] {
        let found: Value = eval(name, offline, 0).stdout.parse().unwrap();
        assert_same(name, &found, &wanted, 1e-5);
    }
    assert_has(
        &eval("org/runs/sims/cover_s43", "0", 2).stderr,
        &["cover_s43", "no such"],
    );
    assert_has(
        &eval("org/runs/../cover_s42", "0", 2).stderr,
        &["config.json"],
    );
}

#[test]
fn a_store_and_an_export_keep_their_backbones_commit_when_the_branch_moves() {
    let project = with_corpora(
        "params = { dataset = 'mosi', backbone = 'org/tiny', epochs = 1, batch = 8, frames = 8 }",
    );
    let cache = "home/.cache/huggingface/hub/models--org--tiny";
    let publish = |digit: &str, backbone: &str| {
        let commit = digit.repeat(40);
        let folder = project.path(cache).join("snapshots");
        project.write(&format!("{cache}/refs/main"), &commit);
        std::fs::create_dir_all(&folder).unwrap();
        std::os::unix::fs::symlink(authors("../backbones").join(backbone), folder.join(commit))
            .unwrap();
    };
    publish("a", "qwen2");
    project.run("sweep r.toml --devices cpu", 0);
    project.run("export --out out", 0);
    publish("b", "llama");
    let again = project.run("sweep r.toml --devices cpu", 0).stderr;
    assert_has(
        &again,
        &["nothing to run", &format!("org/tiny@{}", "b".repeat(40))],
    );
    let wanted = python_json(&project.path("out/mosi/cover_s42/results.json"));
    assert_same(
        "results",
        &project.stdout_json("eval out/mosi/cover_s42"),
        &wanted,
        1e-9,
    );
}

#[test]
fn an_export_has_no_private_path_and_is_still_evaluated_on_its_own_corpus() {
    let elsewhere = tempfile::Builder::new()
        .prefix("ada-lab")
        .tempdir()
        .unwrap();
    let corpus = elsewhere.path().join("mine.pkl");
    let model = elsewhere.path().join("model");
    std::fs::copy(authors("data/raw/SIMS/unaligned_39.pkl"), &corpus).unwrap();
    std::os::unix::fs::symlink(authors("../backbones/qwen2"), &model).unwrap();
    let project = with_corpora(&format!(
        r#"
params = {{ backbone = {model:?}, epochs = 1, batch = 8, frames = 4 }}
variant = [
    {{ label = "Own", dataset = {corpus:?}, label_range = [-1, 1] }},
    {{ label = "Known", dataset = "mosi" }},
]
"#
    ));
    project.run("sweep r.toml --devices cpu", 0);
    project.run("export --out out", 0);
    for (file, bytes) in read_tree(&project.path("out")) {
        let text = String::from_utf8_lossy(&bytes);
        for private in ["ada-lab", "orch test", "tests/golden"] {
            assert!(!text.contains(private), "{private} in {}", file.display());
        }
    }
    let config = python_json(&project.path("out/mosi/cover_s42/config.json"));
    assert_eq!(config["corpus_file"], "./data/raw/MOSI/aligned_50.pkl");

    // The store knows where the files are, even with another corpus under the exported name.
    std::fs::copy(
        authors("data/raw/MOSI/aligned_50.pkl"),
        project.path("mine.pkl"),
    )
    .unwrap();
    let wanted = python_json(&project.path("out/custom/cover_s42/results.json"));
    let eval = "eval out/custom/cover_s42";
    assert_same("with the store", &project.stdout_json(eval), &wanted, 1e-9);

    let eval = format!("{eval} --store none");
    assert_has(&project.run(&eval, 2).stderr, &["mine.pkl is not the file"]);
    std::fs::rename(corpus, project.path("mine.pkl")).unwrap();
    std::fs::rename(model, project.path("model")).unwrap();
    assert_same("without it", &project.stdout_json(&eval), &wanted, 1e-9);
}
