//! The prediction table: a trained model's prediction for every sample under every pattern.
//!
//! Samples do not interact in evaluation, so the metrics for any missing rate or test-time τ, and
//! those of MR-Bench-A, are computed from this table without running the model again. The file is
//! safetensors, with samples in the corpus's order.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};

use crate::gate;
use crate::modality::{Modality, ModalityMask};
use crate::settings::{Steering, ValidMode};
use formats::files;

/// The version of the file's layout.
const FORMAT: u32 = 1;
/// The metadata entry that holds the [`Header`].
const HEADER_KEY: &str = "table";

/// One split's predictions, on the [0,1] scale.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Predictions {
    /// Each sample's prediction under each of [`ModalityMask::PATTERNS`].
    pub patterns: [Vec<f32>; 7],
    /// The empty view's prediction, which is the same for all samples. Robust mode needs it.
    pub empty: Option<f32>,
    /// The ungated text, audio and visual views, if they differ from the patterns T, A and V.
    pub singles: Option<[Vec<f32>; 3]>,
    /// For steered predictions: whether the text's reference view triggered steering, for each
    /// sample under each of [`ModalityMask::PATTERNS`].
    pub text_gate: Option<[Vec<bool>; 7]>,
}

impl Predictions {
    /// Builds predictions from each pattern's row, with the optional parts left out.
    pub fn from_fn(row: impl FnMut(ModalityMask) -> Vec<f32>) -> Self {
        Self {
            patterns: ModalityMask::PATTERNS.map(row),
            ..Self::default()
        }
    }

    /// The number of samples.
    pub fn len(&self) -> usize {
        self.patterns[0].len()
    }

    /// Whether there are no samples.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Every sample's prediction from `modality` alone.
    pub fn single(&self, modality: Modality) -> &[f32] {
        match &self.singles {
            Some(singles) => &singles[modality.index()],
            // The patterns end with T, A and V.
            None => {
                &self.patterns
                    [ModalityMask::PATTERNS.len() - Modality::ALL.len() + modality.index()]
            }
        }
    }

    /// Each sample's prediction under its entry of `masks`: in robust mode if there is a `tau`, and
    /// otherwise in accuracy mode.
    pub fn look_up(&self, masks: &[ModalityMask], tau: Option<f64>) -> Result<Vec<f32>> {
        self.check_lengths(masks.len())?;
        let robust = match (tau, self.empty) {
            (Some(_), None) => {
                bail!("robust mode needs the empty view, which this method does not have")
            }
            (tau, empty) => tau.zip(empty),
        };
        let predict = |(sample, &mask): (usize, &ModalityMask)| {
            let pattern = mask.pattern_index().context("a sample has no modality")?;
            let full = self.patterns[pattern][sample];
            Ok(robust.map_or(full, |(tau, empty)| {
                let single = |modality| {
                    if mask.has(modality) {
                        self.single(modality)[sample]
                    } else {
                        empty
                    }
                };
                gate::robust(mask, full, Modality::ALL.map(single), tau)
            }))
        };
        masks.iter().enumerate().map(predict).collect()
    }

    /// Checks that there are `samples` predictions in each row, and that all are finite.
    pub fn check(&self, samples: usize) -> Result<()> {
        self.check_lengths(samples)?;
        ensure!(
            self.rows()
                .flatten()
                .chain(&self.empty)
                .all(|value| value.is_finite()),
            "a prediction is not finite: the model has diverged"
        );
        Ok(())
    }

    fn rows(&self) -> impl Iterator<Item = &Vec<f32>> {
        self.patterns.iter().chain(self.singles.iter().flatten())
    }

    /// Checks that every row of the table has one value for each sample.
    pub(crate) fn check_lengths(&self, samples: usize) -> Result<()> {
        let flags = self.text_gate.iter().flatten().map(Vec::len);
        for found in self.rows().map(Vec::len).chain(flags) {
            ensure!(
                found == samples,
                "there are {found} predictions for {samples} samples"
            );
        }
        Ok(())
    }

    /// The tensors to save for the split `split`: each one's name and rows.
    fn tensors(&self, split: &str) -> Vec<(String, Vec<Vec<f32>>)> {
        let numbers = |flags: &Vec<bool>| flags.iter().map(|&flag| f32::from(flag)).collect();
        let parts = [
            ("patterns", Some(self.patterns.to_vec())),
            ("empty", self.empty.map(|empty| vec![vec![empty]])),
            ("singles", self.singles.clone().map(Vec::from)),
            (
                "text_gate",
                self.text_gate
                    .as_ref()
                    .map(|rows| rows.iter().map(numbers).collect()),
            ),
        ];
        parts
            .into_iter()
            .filter_map(|(part, rows)| Some((format!("{split}.{part}"), rows?)))
            .collect()
    }

    /// Reads and checks one split's predictions.
    fn load(file: &SafeTensors, split: &str) -> Result<Self> {
        let flags = |row: Vec<f32>| row.into_iter().map(|flag| flag != 0.0).collect();
        let loaded = Self {
            patterns: read_matrix(file, split, "patterns")?
                .with_context(|| format!("it has no `{split}` predictions"))?,
            empty: read_matrix(file, split, "empty")?.and_then(|[row]| row.first().copied()),
            singles: read_matrix(file, split, "singles")?,
            text_gate: read_matrix(file, split, "text_gate")?.map(|rows| rows.map(flags)),
        };
        loaded.check(loaded.len())?;
        Ok(loaded)
    }
}

/// The rows of a float32 matrix, if the file has it.
fn read_matrix<const N: usize>(
    file: &SafeTensors,
    split: &str,
    part: &str,
) -> Result<Option<[Vec<f32>; N]>> {
    let Ok(tensor) = file.tensor(&format!("{split}.{part}")) else {
        return Ok(None);
    };
    let (Dtype::F32, &[count, width]) = (tensor.dtype(), tensor.shape()) else {
        bail!("`{split}.{part}` is not a float32 matrix");
    };
    ensure!(count == N, "`{split}.{part}` has {count} rows, not {N}");
    let values: Vec<f32> = bytemuck::pod_collect_to_vec(tensor.data());
    Ok(Some(std::array::from_fn(|row| {
        values[row * width..][..width].to_vec()
    })))
}

/// The predictions that a training, or steering a trained model, produces.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PredictionTable {
    /// The validation split.
    pub valid: Predictions,
    /// The test split.
    pub test: Predictions,
    /// The τ that the model was trained with, which is also the default at test time.
    pub tau: Option<f64>,
    /// The mode of the validation score that chose the best epoch.
    pub valid_mode: ValidMode,
    /// Under permanent missingness, the one pattern of each validation sample.
    pub valid_masks: Option<Vec<ModalityMask>>,
    /// Set if the predictions are steered.
    pub steering: Option<Steering>,
}

/// The table's fields that are not tensors, stored as JSON in the file's metadata.
#[derive(Serialize, Deserialize)]
struct Header {
    format: u32,
    tau: Option<f64>,
    #[serde(default)]
    valid_mode: ValidMode,
    #[serde(rename = "valid_keys")]
    valid_masks: Option<Vec<usize>>,
    steering: Option<Steering>,
}

impl PredictionTable {
    /// Writes the table atomically. A prediction that is not finite is an error.
    pub fn save(&self, path: &Path) -> Result<()> {
        self.valid.check(self.valid.len())?;
        self.test.check(self.test.len())?;
        let matrices = [self.valid.tensors("valid"), self.test.tensors("test")].concat();
        let flat: Vec<_> = matrices.iter().map(|(_, rows)| rows.concat()).collect();
        let mut views = Vec::new();
        for ((name, rows), values) in matrices.iter().zip(&flat) {
            let shape = vec![rows.len(), rows[0].len()];
            views.push((
                name,
                TensorView::new(Dtype::F32, shape, bytemuck::cast_slice(values))?,
            ));
        }
        let header = Header {
            format: FORMAT,
            tau: self.tau,
            valid_mode: self.valid_mode,
            valid_masks: self
                .valid_masks
                .as_ref()
                .map(|masks| masks.iter().map(|mask| mask.index()).collect()),
            steering: self.steering,
        };
        let entries = HashMap::from([(HEADER_KEY.to_owned(), serde_json::to_string(&header)?)]);
        files::write(path, &safetensors::serialize(views, Some(entries))?)
    }

    /// Reads a table written by [`Self::save`].
    pub fn load(path: &Path) -> Result<Self> {
        files::read_mapped(path, |map| {
            let (_, metadata) =
                SafeTensors::read_metadata(&map).context("it is not a whole prediction table")?;
            let header: Header = files::read_header(&metadata, HEADER_KEY, FORMAT)?;
            let masks = |numbers: Vec<usize>| {
                numbers
                    .into_iter()
                    .map(ModalityMask::new)
                    .collect::<Option<_>>()
                    .context("a validation pattern is not a modality mask")
            };
            let file = SafeTensors::deserialize(&map)?;
            Ok(Self {
                valid: Predictions::load(&file, "valid")?,
                test: Predictions::load(&file, "test")?,
                tau: header.tau,
                valid_mode: header.valid_mode,
                valid_masks: header.valid_masks.map(masks).transpose()?,
                steering: header.steering,
            })
        })
    }
}
