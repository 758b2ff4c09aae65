//! One pass through the model: which rows it computes, and which team takes each.

use std::ops::Range;

use hotset_kernels::KV_TILE;

use crate::{MAX_ROWS, Sequence};

/// With fewer rows than this for each team, reading the weights once for each costs more than
/// handing activations from core to core.
const TEAM_ROWS: usize = 32;

/// What to compute from a row's final hidden state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Want {
    /// The best `count` of the first `vocab` logits, after a repeat penalty.
    Best { count: usize, penalty: f32, vocab: usize },
    /// Every logit.
    Logits,
    /// The log-probability of the sequence's next token, and the best few logits.
    NextLogProb { alternatives: usize },
    /// The state itself.
    Hidden,
}

/// A sequence's share of a pass.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request {
    /// How many of its pending tokens to compute.
    pub count: usize,
    /// How many of those, counted from the last, give an output.
    pub outputs: usize,
    pub want: Want,
}

impl Request {
    pub const NONE: Self = Self { count: 0, outputs: 0, want: Want::Logits };
}

/// One token of a pass.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Row {
    pub token: u32,
    pub position: usize,
    /// The index of its sequence.
    pub sequence: usize,
    /// The index of its output; outputs are in the order of the sequences, then of the positions.
    pub output: Option<usize>,
}

impl Row {
    /// For a row that has come through the last mixer.
    #[inline]
    pub fn output_index(&self) -> usize {
        self.output.expect("rows without an output were dropped")
    }
}

/// The rows of a pass, dealt to teams.
///
/// A few rows go to one team of all the workers, which divide each matrix and exchange their
/// results. Many rows go to smaller teams, which each read every weight and exchange less.
#[derive(Debug)]
pub(crate) struct Deal {
    /// Team after team.
    pub rows: Vec<Row>,
    pub team_size: usize,
    /// Where each team's rows start, and then their number.
    bounds: Vec<usize>,
    /// The team of each output.
    output_teams: Vec<usize>,
    /// Whether any row is the first of its sequence.
    pub has_start: bool,
    dealt: Vec<(usize, Row)>,
}

impl Deal {
    pub fn new(workers: usize) -> Self {
        Self {
            rows: Vec::with_capacity(MAX_ROWS),
            team_size: workers,
            bounds: Vec::with_capacity(workers + 1),
            output_teams: Vec::with_capacity(MAX_ROWS),
            has_start: false,
            dealt: Vec::with_capacity(MAX_ROWS),
        }
    }

    pub fn deal<'a>(
        &mut self,
        (workers, most_teams): (usize, usize),
        sequences: impl Iterator<Item = &'a Sequence> + Clone,
    ) {
        let total: usize = sequences.clone().map(|sequence| sequence.request.count).sum();
        assert!(total <= MAX_ROWS);
        let fits = |teams: &usize| workers.is_multiple_of(*teams);
        let teams = (1..=most_teams.min(total / TEAM_ROWS)).rev().find(fits).unwrap_or(1);
        (self.team_size, self.has_start) = (workers / teams, false);
        self.dealt.clear();
        self.output_teams.clear();

        // Back and forth, so that each team gets early positions and costly late ones. A key tile
        // has one writer, so the team changes only between tiles.
        let mut team = 0;
        for (index, sequence) in sequences.enumerate() {
            let (first, Request { count, outputs, .. }) = (sequence.computed(), sequence.request);
            self.has_start |= first == 0 && count > 0;
            for position in first..first + count {
                if teams > 1 && (position == first || position % KV_TILE == 0) {
                    let run = (KV_TILE - position % KV_TILE).min(first + count - position);
                    let turn = (2 * self.dealt.len() + run) * teams / total;
                    team = turn.min(2 * teams - 1 - turn);
                }
                let gives_output = position + outputs >= first + count;
                let output = gives_output.then_some(self.output_teams.len());
                self.output_teams.extend(output.map(|_| team));
                let token = sequence.tokens()[position];
                self.dealt.push((team, Row { token, position, sequence: index, output }));
            }
        }

        self.rows.clear();
        self.bounds.clear();
        for team in 0..teams {
            self.bounds.push(self.rows.len());
            self.rows
                .extend(self.dealt.iter().filter(|dealt| dealt.0 == team).map(|dealt| dealt.1));
        }
        self.bounds.push(self.rows.len());
    }

    pub fn rows_of(&self, worker: usize) -> &[Row] {
        let team = worker / self.team_size;
        &self.rows[self.bounds[team]..self.bounds[team + 1]]
    }

    /// The workers that hold the parts of `output`.
    pub fn workers_of(&self, output: usize) -> Range<usize> {
        let first = self.output_teams[output] * self.team_size;
        first..first + self.team_size
    }
}
