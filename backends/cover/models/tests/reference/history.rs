//! The typed history keeps the exact JSON of `history.json` and of checkpoints.

use cover_models::history::EpochRecord;

#[test]
fn a_history_is_written_back_with_the_same_fields_in_the_same_order() {
    let scores = r#"{"MAE":0.7310585786300049,"Corr":-0.25,"Acc2":null,"F1":1.0}"#;
    let start = r#""epoch":0,"train":{"task":0.5,"con":0.1,"total":5.1},"train_time":1.5"#;
    for rest in [
        format!(r#""valid":{{"TAV":{scores},"A":{scores},"Avg":{scores}}}"#),
        format!(r#""valid":{{"Avg":{scores}}},"stage":2"#),
        r#""valid":null,"stage":1"#.to_owned(),
    ] {
        let text = format!("{{{start},{rest}}}");
        let record: EpochRecord = serde_json::from_str(&text).unwrap();
        assert_eq!(serde_json::to_string(&record).unwrap(), text);
    }
}
