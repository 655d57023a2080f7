//! Packs views into the rows of one matrix, storing each shared prefix once.
//!
//! A view's sequence is its prompt, a block for each modality, and the fusion tokens. A block is an
//! opening token, the frames (or placeholders if the modality is missing) and a closing token.
//! Attention is causal, so everything before the first real frame is the same for every sample.

use cover_protocol::modality::{Modality, ModalityMask};
use nn::decoder::PackedRows;
use nn::kernels::{CsrMatrix, PrefixGroup};
use std::collections::BTreeMap;
use std::ops::Range;

/// The first rows of `special.weight`: an opening and a closing token for each modality.
const BOUNDARIES: usize = 6;
/// The rows of `special.weight` before the fusion tokens: the boundaries, then a placeholder for
/// each modality.
pub const SPECIAL: usize = BOUNDARIES + 3;

/// One input sequence: a sample with some of its modalities, under a prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct View {
    /// The mask that the prompt describes.
    pub prompt: ModalityMask,
    /// The modalities whose blocks hold features instead of placeholders.
    pub content: ModalityMask,
    /// The sample's index in the batch.
    pub sample: usize,
    /// Keeps a view that will be steered from being merged with an otherwise equal reference view.
    pub steered: bool,
}

impl View {
    /// The sample with the modalities of `mask`, under that mask's prompt.
    pub fn new(mask: ModalityMask, sample: usize) -> Self {
        Self {
            prompt: mask,
            content: mask,
            sample: if mask == ModalityMask::EMPTY {
                0
            } else {
                sample
            },
            steered: false,
        }
    }

    /// The prompt of `mask` without any features, which is the same for all samples.
    pub fn content_free(mask: ModalityMask) -> Self {
        Self {
            prompt: mask,
            ..Self::new(ModalityMask::EMPTY, 0)
        }
    }
}

/// The lengths that determine a model's input sequences. Tokens are rows of a table that holds the
/// prompts' embeddings, then the special tokens, then the projected features of each modality.
#[derive(Clone, Debug)]
pub struct Sequences {
    /// The length of each mask's prompt.
    pub prompts: Vec<usize>,
    pub frames: usize,
    pub fusion_tokens: usize,
}

/// A list of views, packed for the decoder.
pub struct Packing {
    /// The decoder's input. The pooled output is `[(3 + K) · V, D]`: the three blocks' means, then
    /// each fusion token, each for all views.
    pub rows: PackedRows,
    /// Each view's group, and its index in that group.
    locations: Vec<Option<(PrefixGroup, usize)>>,
}

impl Sequences {
    /// The number of tokens after the prompt.
    fn body_length(&self) -> usize {
        3 * (self.frames + 2) + self.fusion_tokens
    }

    /// The length of the longest sequence.
    pub fn longest(&self) -> usize {
        self.prompts.iter().max().unwrap_or(&0) + self.body_length()
    }

    /// The table's row for each token of a view, in a batch of `samples`.
    fn tokens(&self, view: View, samples: usize) -> impl Iterator<Item = usize> {
        let prompt: usize = self.prompts[..view.prompt.index()].iter().sum();
        let special: usize = self.prompts.iter().sum();
        let frames = self.frames;
        let features = special + SPECIAL + self.fusion_tokens;
        let block = move |modality: Modality| {
            let j = modality.index();
            let present = view.content.has(modality);
            let first = features + (j * samples + view.sample) * frames;
            let inside = (0..frames).map(move |t| {
                if present {
                    first + t
                } else {
                    special + BOUNDARIES + j
                }
            });
            [special + 2 * j]
                .into_iter()
                .chain(inside)
                .chain([special + 2 * j + 1])
        };
        (prompt..prompt + self.prompts[view.prompt.index()])
            .chain(Modality::ALL.into_iter().flat_map(block))
            .chain(special + SPECIAL..features)
    }

    /// The number of a view's leading tokens that do not depend on its sample.
    fn prefix_length(&self, view: View) -> usize {
        let first = Modality::ALL
            .iter()
            .position(|&modality| view.content.has(modality));
        self.prompts[view.prompt.index()]
            + first.map_or(self.body_length(), |blocks| blocks * (self.frames + 2) + 1)
    }

    /// Packs the views of a batch of `samples`. A `None` gives zeros in the output. Unless `share`
    /// is set, no tokens are shared between views.
    pub fn pack(&self, views: &[Option<View>], samples: usize, share: bool) -> Packing {
        let mut families: BTreeMap<_, BTreeMap<View, Vec<usize>>> = BTreeMap::new();
        for (view_index, view) in views.iter().enumerate() {
            if let Some(view) = *view {
                let family = (
                    view.prompt,
                    view.content,
                    if share { 0 } else { view_index },
                );
                families
                    .entry(family)
                    .or_default()
                    .entry(view)
                    .or_default()
                    .push(view_index);
            }
        }

        let mut packing = Packing {
            rows: PackedRows::default(),
            locations: vec![None; views.len()],
        };
        let mut tokens = Vec::new();
        for members in families.into_values() {
            let first = *members.keys().next().expect("a family has a member");
            let prefix = self.prefix_length(first);
            let suffix = self.prompts[first.prompt.index()] + self.body_length() - prefix;
            let group = PrefixGroup {
                start: tokens.len(),
                prefix,
                count: members.len(),
                suffix,
            };
            tokens.extend(self.tokens(first, samples).take(prefix));
            for (index, (view, locations)) in members.into_iter().enumerate() {
                tokens.extend(self.tokens(view, samples).skip(prefix));
                for view_index in locations {
                    packing.locations[view_index] = Some((group, index));
                }
            }
            packing.rows.groups.push(group);
        }
        packing.rows.input = CsrMatrix::gather(tokens);

        let blocks = (0..3).map(|j| j * (self.frames + 2) + 1..(j + 1) * (self.frames + 2) - 1);
        let fusion =
            (self.body_length() - self.fusion_tokens..self.body_length()).map(|k| k..k + 1);
        let mut output = CsrMatrix::default();
        for part in blocks.chain(fusion) {
            let from_end = self.body_length() - part.end..self.body_length() - part.start;
            for view_index in 0..views.len() {
                output.push_mean(packing.last_rows(view_index, from_end.clone()));
            }
        }
        packing.rows.output = output;
        packing
    }
}

impl Packing {
    /// The rows of some tokens of the view `view_index`, in sequence order. `from_end` counts back
    /// from the last token, which is 0.
    pub fn last_rows(
        &self,
        view_index: usize,
        from_end: Range<usize>,
    ) -> impl Iterator<Item = usize> {
        self.locations[view_index]
            .into_iter()
            .flat_map(move |(group, index)| {
                from_end
                    .clone()
                    .rev()
                    .map(move |back| group.row(index, group.prefix + group.suffix - 1 - back))
            })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paper() -> Sequences {
        Sequences {
            prompts: vec![80, 74, 74, 72, 74, 72, 72, 74],
            frames: 50,
            fusion_tokens: 4,
        }
    }

    #[test]
    fn a_table_of_predictions_takes_905_tokens_a_sample() {
        let tokens = |samples| {
            let views: Vec<_> = ModalityMask::PATTERNS
                .iter()
                .flat_map(|&mask| (0..samples).map(move |i| Some(View::new(mask, i))))
                .collect();
            paper().pack(&views, samples, true).rows.input.rows()
        };
        assert_eq!(tokens(3) - tokens(2), 905);
    }

    #[test]
    fn every_view_finds_its_own_tokens_with_and_without_sharing() {
        let sequences = paper();
        let views: Vec<_> = (0..24)
            .map(|i| {
                Some(if i % 5 == 0 {
                    View::content_free(ModalityMask::ALL[i % 8])
                } else {
                    View::new(ModalityMask::ALL[i % 8], i % 2)
                })
            })
            .collect();
        for share in [true, false] {
            let packing = sequences.pack(&views, 2, share);
            let mut unshared = 0;
            for (view_index, view) in views.iter().flatten().enumerate() {
                let expected: Vec<_> = sequences.tokens(*view, 2).collect();
                let actual = packing
                    .last_rows(view_index, 0..expected.len())
                    .map(|row| packing.rows.input.sources[row] as usize);
                assert_eq!(actual.collect::<Vec<_>>(), expected);
                unshared += expected.len();
            }
            assert_eq!(packing.rows.input.rows() < unshared, share);
        }
    }
}
