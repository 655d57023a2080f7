//! Whether a metric should be high or low, judging by its name.
//!
//! Searches, tables and the live view all use this one rule.

#[rustfmt::skip]
const LOWER_IS_BETTER: &[&str] = &[
    "loss", "losses", "error", "errors", "err", "mae", "mse", "rmse", "msle", "rmsle", "mape",
    "smape", "nll", "logloss", "crossentropy", "xent", "perplexity", "ppl", "bpc", "bpb", "bpd",
    "wer", "cer", "eer", "ece", "brier", "fid", "lpips", "regret", "cost", "latency",
];
#[rustfmt::skip]
const HIGHER_IS_BETTER: &[&str] = &[
    "accuracy", "acc", "f1", "r2", "top1", "top5", "auc", "auroc", "auprc", "corr", "correlation",
    "pearson", "spearman", "mcc", "precision", "recall", "bleu", "rouge", "rougel", "iou", "miou",
    "dice", "psnr", "ssim", "ndcg", "mrr", "reward", "return", "throughput",
];
/// Words that may follow a metric's name without changing its direction.
#[rustfmt::skip]
const QUALIFIERS: &[&str] = &[
    "train", "training", "val", "valid", "validation", "dev", "test", "eval", "epoch", "step",
    "mean", "avg", "average", "median", "total", "best", "last", "final", "ema", "macro", "micro",
    "weighted", "rate", "score", "top",
];
/// Words that may reverse a metric's direction, as in `neg_mean_squared_error` or `steps_to_accuracy`.
#[rustfmt::skip]
const MODIFIERS: &[&str] = &[
    "neg", "negative", "negated", "minus", "inv", "inverse", "delta", "diff", "std", "to", "per",
];
/// Words that name a quantity derived from a metric, as in `loss_scale` or `error_reduction`.
#[rustfmt::skip]
const DERIVED: &[&str] = &[
    "scale", "weight", "drop", "gain", "reduction", "decrease", "improvement", "recovered", "free",
    "savings",
];
/// Metric names of several words for which lower is better.
const LOWER_IS_BETTER_PHRASES: [&str; 3] = [
    "cross entropy",
    "neg log likelihood",
    "negative log likelihood",
];

/// The direction of a metric whose name ends in an unambiguous word. `val_loss`,
/// `loss/train` and `acc@5` have one. `loss_scale`, `neg_loss` and `score` have none.
pub fn higher_is_better(metric: &str) -> Option<bool> {
    let mut words = words(metric);
    let is_suffix = |word: &mut String| {
        QUALIFIERS.contains(&word.as_str()) || word.bytes().all(|byte| byte.is_ascii_digit())
    };
    while words.pop_if(is_suffix).is_some() {}
    let name = words.join(" ");
    let phrase = LOWER_IS_BETTER_PHRASES
        .iter()
        .find_map(|phrase| name.strip_suffix(phrase));
    let mut other_words = phrase.unwrap_or(&name).split(' ');
    if other_words.any(|word| MODIFIERS.contains(&word)) || metric.starts_with(['-', '1']) {
        return None;
    }
    if phrase.is_some() {
        return Some(false);
    }
    // `top1` means an accuracy, unless a word before it says otherwise, as in `error_top1`.
    if let [.., before, last] = &words[..]
        && last.starts_with("top")
        && let Some(direction) = direction_of_word(before)
    {
        return Some(direction);
    }
    direction_of_word(words.last()?)
}

/// Whether a name that [`higher_is_better`] cannot decide is still more likely a loss than a score,
/// as `loss_ce` and `wer_clean` are. A search must choose a direction, where a table need not.
pub(crate) fn is_probably_loss(metric: &str) -> bool {
    let words = words(metric);
    let is_score = words
        .iter()
        .any(|word| direction_of_word(word) == Some(true));
    // `loss_per_token` is a loss, and `tokens_per_error` is not.
    let mut numerator = words.iter().take_while(|word| *word != "per");
    let is_modified = words.iter().any(|word| {
        word != "per" && MODIFIERS.contains(&word.as_str()) || DERIVED.contains(&word.as_str())
    });
    numerator.any(|word| direction_of_word(word) == Some(false))
        && !is_score
        && !is_modified
        && !metric.starts_with(['-', '1'])
}

/// Whether `word` names a metric for which higher is better; `None` if the word is unknown.
fn direction_of_word(word: &str) -> Option<bool> {
    let without_number = word.trim_end_matches(|c: char| c.is_ascii_digit());
    let is_in = |list: &[&str]| list.contains(&word) || list.contains(&without_number);
    if is_in(HIGHER_IS_BETTER) {
        Some(true)
    } else if is_in(LOWER_IS_BETTER) {
        Some(false)
    } else {
        None
    }
}

/// The lower-case words of a name in snake case, camel case or with any other separator.
fn words(name: &str) -> Vec<String> {
    let mut spaced = String::new();
    let mut lower_case_run = 0;
    for character in name.chars() {
        // One lower-case letter is not a word of its own: `mIoU` and `IoU` stay whole.
        if character.is_uppercase() && lower_case_run > 1 {
            spaced.push(' ');
        }
        lower_case_run = if character.is_lowercase() {
            lower_case_run + 1
        } else {
            0
        };
        spaced.extend(character.to_lowercase());
    }
    let words = spaced.split(|c: char| !c.is_alphanumeric());
    // The `L` of `rougeL` is not a word.
    let is_word = |word: &&str| !word.is_empty() && *word != "l";
    words.filter(is_word).map(str::to_owned).collect()
}

#[cfg(test)]
mod tests {
    use super::higher_is_better;

    #[test]
    fn only_an_unambiguous_name_has_a_direction() {
        let lower = "train_loss val/Loss Loss/train valLoss train_loss_epoch top5_error err_top1 \
                     error_rate brier_score val_cross_entropy neg_log_likelihood valid.MAE";
        let higher = "acc_test val_acc acc@5 Acc2 val_top1 f1_score f1_macro mIoU rougeL bleu4 \
                      valid.Corr r2";
        let unknown = "score x loss_scale acc_drop neg_mean_squared_error steps_to_accuracy \
                       1-acc -loss loss_std epoch entropy";
        for (names, expected) in [(lower, Some(false)), (higher, Some(true)), (unknown, None)] {
            for name in names.split_whitespace() {
                assert_eq!(higher_is_better(name), expected, "{name}");
            }
        }
    }
}
