//! Views as rows of one matrix, with every token that several of them share in it once.
//!
//! Attention is causal, so the prompt, the leading placeholder blocks and the token that opens the
//! first real block are the same for every sample of a view.

use cover_protocol::pattern::{Key, Modality};
use nn::decoder::Rows;
use nn::kernels::{Group, RowMix};
use std::collections::BTreeMap;
use std::ops::Range;

/// The rows of `special.weight` before the fusion tokens: a pair of boundaries for each modality,
/// then a placeholder for each.
const BOUNDARIES: usize = 6;
pub const SPECIAL: usize = BOUNDARIES + 3;

/// One sample as the decoder is shown it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct View {
    pub prompt: Key,
    /// The blocks that hold features.
    pub content: Key,
    pub sample: usize,
    /// Views that will be steered must not be merged with the references that they equal.
    pub steered: bool,
}

impl View {
    /// The sample with the modalities of `key`, under that key's prompt.
    pub fn of(key: Key, sample: usize) -> Self {
        Self {
            prompt: key,
            content: key,
            sample: if key == Key::EMPTY { 0 } else { sample },
            steered: false,
        }
    }

    /// The prompt of `key` without any features, which is the same for all samples.
    pub fn content_free(key: Key) -> Self {
        Self {
            prompt: key,
            ..Self::of(Key::EMPTY, 0)
        }
    }
}

/// The sequences of a model. Their tokens are rows of a table that holds the prompts' embeddings,
/// then the special tokens, then the projected features of each modality.
#[derive(Clone, Debug)]
pub struct Sequences {
    /// The prompts' lengths, by key.
    pub prompts: Vec<usize>,
    pub frames: usize,
    pub fusion_tokens: usize,
}

/// The rows for a list of views, and where each view is among them.
pub struct Packing {
    /// Its output has the three block means and then each fusion token, each for all views.
    pub rows: Rows,
    /// Each view's group and its index there.
    places: Vec<Option<(Group, usize)>>,
}

impl Sequences {
    /// The tokens after the prompt.
    fn body(&self) -> usize {
        3 * (self.frames + 2) + self.fusion_tokens
    }

    pub fn longest(&self) -> usize {
        self.prompts.iter().max().unwrap_or(&0) + self.body()
    }

    /// The table's rows for a view's tokens, in a batch of `samples`.
    fn tokens(&self, view: View, samples: usize) -> impl Iterator<Item = usize> {
        let prompt: usize = self.prompts[..view.prompt.index()].iter().sum();
        let special: usize = self.prompts.iter().sum();
        let (frames, features) = (self.frames, special + SPECIAL + self.fusion_tokens);
        let block = move |modality: Modality| {
            let (j, present) = (modality.index(), view.content.has(modality));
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

    /// The tokens of a view that do not depend on its sample.
    fn constant(&self, view: View) -> usize {
        let first = Modality::ALL
            .iter()
            .position(|&modality| view.content.has(modality));
        self.prompts[view.prompt.index()]
            + first.map_or(self.body(), |blocks| blocks * (self.frames + 2) + 1)
    }

    /// Lays out the views of a batch of `samples`. A `None` keeps its place in the output, as zeros.
    /// Without `share`, every view has all of its tokens to itself.
    pub fn pack(&self, views: &[Option<View>], samples: usize, share: bool) -> Packing {
        let mut families: BTreeMap<_, BTreeMap<View, Vec<usize>>> = BTreeMap::new();
        for (place, view) in views.iter().enumerate() {
            if let Some(view) = *view {
                let family = (view.prompt, view.content, if share { 0 } else { place });
                families
                    .entry(family)
                    .or_default()
                    .entry(view)
                    .or_default()
                    .push(place);
            }
        }

        let mut packing = Packing {
            rows: Rows::default(),
            places: vec![None; views.len()],
        };
        let mut tokens = Vec::new();
        for members in families.into_values() {
            let first = *members.keys().next().expect("a family has a member");
            let prefix = self.constant(first);
            let own = self.prompts[first.prompt.index()] + self.body() - prefix;
            let group = Group {
                start: tokens.len(),
                prefix,
                count: members.len(),
                own,
            };
            tokens.extend(self.tokens(first, samples).take(prefix));
            for (index, (view, places)) in members.into_iter().enumerate() {
                tokens.extend(self.tokens(view, samples).skip(prefix));
                places
                    .into_iter()
                    .for_each(|place| packing.places[place] = Some((group, index)));
            }
            packing.rows.groups.push(group);
        }
        packing.rows.input = RowMix::gather(tokens);

        let blocks = (0..3).map(|j| j * (self.frames + 2) + 1..(j + 1) * (self.frames + 2) - 1);
        let fusion = (self.body() - self.fusion_tokens..self.body()).map(|k| k..k + 1);
        let mut output = RowMix::default();
        for part in blocks.chain(fusion) {
            let from_end = self.body() - part.end..self.body() - part.start;
            (0..views.len())
                .for_each(|place| output.push_mean(packing.last_rows(place, from_end.clone())));
        }
        packing.rows.output = output;
        packing
    }
}

impl Packing {
    /// The rows of a view's tokens that are `from_end` before its last, in the sequence's order.
    pub fn last_rows(&self, place: usize, from_end: Range<usize>) -> impl Iterator<Item = usize> {
        self.places[place]
            .into_iter()
            .flat_map(move |(group, index)| {
                from_end
                    .clone()
                    .rev()
                    .map(move |back| group.row(index, group.prefix + group.own - 1 - back))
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
            let views: Vec<_> = Key::PATTERNS
                .iter()
                .flat_map(|&key| (0..samples).map(move |i| Some(View::of(key, i))))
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
                    View::content_free(Key::ALL[i % 8])
                } else {
                    View::of(Key::ALL[i % 8], i % 2)
                })
            })
            .collect();
        for share in [true, false] {
            let packing = sequences.pack(&views, 2, share);
            let mut unshared = 0;
            for (place, view) in views.iter().flatten().enumerate() {
                let wanted: Vec<_> = sequences.tokens(*view, 2).collect();
                let found = packing
                    .last_rows(place, 0..wanted.len())
                    .map(|row| packing.rows.input.sources[row] as usize);
                assert_eq!(found.collect::<Vec<_>>(), wanted);
                unshared += wanted.len();
            }
            assert_eq!(packing.rows.input.rows() < unshared, share);
        }
    }
}
