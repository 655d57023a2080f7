//! `--paper`, from a sweep with the paper's settings to the figure beside ours.

use serde_json::json;

use crate::project::{Project, assert_has, require_program};
use crate::support::assert_same;

/// Noise in the shapes of MOSI, and annotations for it. The validation clips are all alike, so no
/// epoch beats the first, and the training stops as early as its settings allow.
const CORPUS: &str = r#"
import json, os, pickle, random, sys

random.seed(0)
os.makedirs("data/raw/MOSI", exist_ok=True)
os.makedirs("data/mrbench_a", exist_ok=True)
corpus = {}
for split, size in [("train", 1284), ("valid", 229), ("test", int(sys.argv[1]))]:
    draw = float if split == "valid" else random.random
    corpus[split] = {"id": list(range(size)), "regression_labels": [at % 2 * 2 - 1.0 for at in range(size)]}
    for key, width in [("text", 768), ("audio", 5), ("vision", 20)]:
        corpus[split][key] = [[[draw() for _ in range(width)]] for _ in range(size)]
    with open(f"data/mrbench_a/mosi_{split}.jsonl", "w") as file:
        for at in range(size):
            sign = at % 2 * 2 - 1
            case, text = ("conflict", -sign) if at < 30 else ("consensus", sign)
            print(json.dumps({"id": at, "case_type": case, "label_polarity": sign, "shortcut_polarity": text}), file=file)
with open("data/raw/MOSI/aligned_50.pkl", "wb") as file:
    pickle.dump(corpus, file)
"#;

#[test]
#[ignore = "needs python3"]
fn only_the_papers_settings_on_a_corpus_of_its_shape_get_its_figures() {
    require_program("python3");
    let project = Project::empty();
    let write_corpus = |test_clips: &str| {
        let mut python = project.program("python3");
        project
            .spawn(python.args(["-c", CORPUS, test_clips]))
            .ends_with(0);
    };
    let sweep = "sweep table2 --only MISA --set dataset=mosi --set seed=42";
    write_corpus("686");
    project.run(sweep, 0);

    let cells = project.json("results --paper");
    let corr = &cells[0]["metrics"]["Avg.Corr"];
    let distance = corr["mean"].as_f64().unwrap() - 0.479;
    let published = json!({"value": 0.479, "distance": distance, "source": "Table 2, 3 seeds"});
    assert_same("published", &corr["published"], &published, 1e-12);
    for format in ["table", "md", "latex", "csv"] {
        let output = project.run(&format!("results --paper --format {format}"), 0);
        let shown = output.stdout + &output.stderr;
        assert_has(&shown, &["1.166", "is not ours", "Table 2, 3 seeds"]);
    }
    project.run("report --paper --out r.html", 0);
    assert_has(&project.read("r.html"), &["1.166", "is not ours"]);

    project.run(&format!("{sweep} --set epochs=1"), 0);
    let refusal = project.run("results --paper", 2).stderr;
    assert_has(&refusal, &["`epochs` is 1"]);

    // The shapes are known once the corpus has been read, so this training need not end.
    write_corpus("685");
    let other = project.start(sweep);
    other.await_text("train MISA");
    project.run("cancel --now", 0);
    other.end();
    let refusal = project.run("results --paper", 2).stderr;
    assert_has(&refusal, &["split sizes", "[1284, 229, 685]"]);
}
