//! A token stream read as several lanes side by side.

use std::ops::Range;

use crate::Tokens;

/// A stream cut into equal lanes, each read in order in segments, as in Transformer-XL's reference
/// code. Fewer tokens than there are lanes are left over and dropped; a short last segment is used.
#[derive(Clone)]
pub struct Lanes {
    tokens: Tokens,
    lanes: usize,
    segment_len: usize,
}

/// One segment of some lanes. Both lists are `[lanes, length]`.
pub struct Segment {
    /// What the model reads.
    pub inputs: Vec<u32>,
    /// The token after each input.
    pub targets: Vec<u32>,
}

impl Lanes {
    /// `None` unless each lane gets two tokens: one to read and one to predict.
    pub fn new(tokens: Tokens, lanes: usize, segment_len: usize) -> Option<Self> {
        assert!(lanes > 0 && segment_len > 0);
        (tokens.count() / lanes >= 2).then_some(Self { tokens, lanes, segment_len })
    }

    /// The number of lanes.
    pub fn lanes(&self) -> usize {
        self.lanes
    }

    /// How many tokens of each lane are predicted.
    pub fn targets_per_lane(&self) -> usize {
        self.tokens.count() / self.lanes - 1
    }

    /// The length of the longest segment.
    pub fn segment_len(&self) -> usize {
        self.segment_len.min(self.targets_per_lane())
    }

    /// The number of segments in a lane.
    pub fn segments(&self) -> usize {
        self.targets_per_lane().div_ceil(self.segment_len)
    }

    /// Segment `index` of `lanes`.
    pub fn segment(&self, index: usize, lanes: Range<usize>) -> Segment {
        assert!(index < self.segments() && lanes.end <= self.lanes);
        let offset = index * self.segment_len;
        let len = self.segment_len.min(self.targets_per_lane() - offset);
        let [inputs, targets] = [0, 1].map(|shift| {
            let starts =
                lanes.clone().map(|lane| lane * (self.targets_per_lane() + 1) + offset + shift);
            starts.flat_map(|start| self.tokens.read(start..start + len)).collect()
        });
        Segment { inputs, targets }
    }
}
