//! `text_bert`: BERT's token ids, attention mask and segment ids, which give the text's lengths.

use anyhow::{Context, Result, bail, ensure};

use formats::array::Array;

/// The number of BERT's inputs: token ids, attention mask and segment ids.
const INPUTS: usize = 3;
/// The index of the attention mask among the inputs.
const MASK: usize = 1;

/// The order of the axes of `text_bert`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum AxisOrder {
    /// Samples × 3 × steps, as in MMSA's published files.
    StepsLast,
    /// Samples × steps × 3, as one version of MMSA's `DataPre.py` writes it.
    StepsFirst,
}

impl AxisOrder {
    /// Detects the order from the array's shape. Fails if the shape fits neither order.
    pub fn detect(array: &Array) -> Result<Self> {
        match array.shape() {
            // With three steps, only the values can tell the two apart.
            [_, INPUTS, INPUTS] if Self::StepsLast.lengths(array).is_err() => Ok(Self::StepsFirst),
            [_, INPUTS, (1..)] => Ok(Self::StepsLast),
            [_, (1..), INPUTS] => Ok(Self::StepsFirst),
            shape => bail!(
                "expected samples × 3 × steps or samples × steps × 3, found the shape {shape:?}"
            ),
        }
    }

    fn steps(self, array: &Array) -> usize {
        match self {
            Self::StepsLast => array.shape()[2],
            Self::StepsFirst => array.shape()[1],
        }
    }

    /// The length of each sample's text, according to its attention mask.
    fn lengths(self, array: &Array) -> Result<Vec<f32>> {
        let steps = self.steps(array);
        let mut inputs = vec![0.0; INPUTS * steps];
        let mut lengths = Vec::new();
        for sample in 0..array.shape()[0] {
            array.read_entry(sample, &mut inputs);
            let mask = (0..steps).map(|step| match self {
                Self::StepsLast => inputs[MASK * steps + step],
                Self::StepsFirst => inputs[step * INPUTS + MASK],
            });
            let length = mask_length(mask).with_context(|| {
                format!("the attention mask of the sample at index {sample} is not ones followed by zeros")
            })?;
            lengths.push(length as f32);
        }
        Ok(lengths)
    }
}

/// The number of leading ones, if only zeros follow them.
fn mask_length(mask: impl Iterator<Item = f32> + Clone) -> Option<usize> {
    let length = mask.clone().take_while(|&flag| flag == 1.0).count();
    mask.skip(length).all(|flag| flag == 0.0).then_some(length)
}

/// The number of tokens of each sample, for text features that have `text_steps` steps.
pub(super) fn lengths(array: &Array, text_steps: usize) -> Result<Vec<f32>> {
    let order = AxisOrder::detect(array)?;
    let steps = order.steps(array);
    // Text features of one pooled step have no padding, so their steps need not match.
    ensure!(
        steps == text_steps || text_steps == 1,
        "it has {steps} steps, but `text` has {text_steps}: `text` must be samples × steps × features, with a step for each token"
    );
    order.lengths(array)
}
