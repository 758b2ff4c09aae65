//! The short list of coarse steps that every back end executes.

use crate::{FeedForward, Mixer, ModelSpec, binding::CONVOLUTION_IN};

/// What a tensor is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[allow(missing_docs)]
pub enum Role {
    Embedding,
    Positions,
    MixerNorm,
    Query,
    Key,
    Value,
    QueryNorm,
    KeyNorm,
    AttentionOut,
    ConvolutionGateIn,
    ConvolutionGateOut,
    ConvolutionValue,
    ConvolutionTaps,
    ConvolutionOut,
    MixerPostNorm,
    FeedForwardNorm,
    Gate,
    Up,
    Down,
    FeedForwardPostNorm,
    Router,
    ExpertGate,
    ExpertUp,
    ExpertDown,
    FinalNorm,
    Head,
}

/// Names one tensor of a model, and gives its shape. A norm is one row. A matrix or a norm may
/// have a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Weight {
    /// Its layer; zero for a tensor outside the layers.
    pub layer: usize,
    /// What it is for.
    pub role: Role,
    /// Its expert; zero for a tensor outside the experts.
    pub expert: usize,
    /// Outputs.
    pub rows: usize,
    /// Inputs.
    pub cols: usize,
}

impl Weight {
    /// Whether it is a norm's weights, not a matrix.
    pub fn is_norm(&self) -> bool {
        use Role::*;
        matches!(self.role, MixerNorm | MixerPostNorm | QueryNorm | KeyNorm | FinalNorm)
            || matches!(self.role, FeedForwardNorm | FeedForwardPostNorm)
    }
}

/// A model as steps.
#[derive(Clone, Debug, PartialEq)]
pub struct Program {
    /// Starts the residual stream, by token.
    pub embedding: Weight,
    /// Adds to it, by position.
    pub positions: Option<Weight>,
    /// Every layer's steps.
    pub steps: Vec<Step>,
    /// Normalizes the residual stream for the head.
    pub final_norm: Weight,
    /// Gives the logits. For a tied head this is the embedding.
    pub head: Weight,
}

/// One step. `M` stands for a matrix and `V` for a norm or another small tensor, so that a back
/// end can [`map`](Step::map) the names to its own copies.
#[derive(Clone, Debug, PartialEq)]
pub enum Step<M = Weight, V = Weight> {
    /// Residual to [`Input::Mixed`].
    Attention(Attention<M, V>),
    /// Residual to [`Input::Mixed`].
    Convolution(Convolution<M, V>),
    /// Residual to [`Input::Hidden`].
    Up(Up<M, V>),
    /// Adds to the residual.
    Project(Project<M, V>),
    /// Adds to the residual.
    Experts(Experts<M, V>),
}

/// Norm, project to queries, keys and values, and attend.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention<M = Weight, V = Weight> {
    /// Of the input.
    pub norm: V,
    /// Queries, keys and values.
    pub projections: [M; 3],
    /// Of each query head and each key head.
    pub head_norms: Option<[V; 2]>,
    /// Index into [`ModelSpec::ropes`].
    pub rope: Option<usize>,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
    /// How many attention steps come before this one.
    pub slot: usize,
}

/// Norm, project to `b`, `c` and `x`, and give `c` times the causal convolution of `b * x`.
#[derive(Clone, Debug, PartialEq)]
pub struct Convolution<M = Weight, V = Weight> {
    /// Of the input.
    pub norm: V,
    /// `b`, `c` and `x`.
    pub projections: [M; 3],
    /// A row for each channel, with the current position's tap last.
    pub taps: V,
    /// How many convolution steps come before this one.
    pub slot: usize,
}

/// Norm, and give `activation(gate) * up`, or `activation(up)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Up<M = Weight, V = Weight> {
    /// Of the input.
    pub norm: V,
    /// Absent in a plain feed-forward.
    pub gate: Option<M>,
    /// The projection.
    pub up: M,
}

/// What a [`Project`] step reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// The result of the last attention or convolution.
    Mixed,
    /// The result of the last [`Up`].
    Hidden,
}

/// Multiply, and add to the residual.
#[derive(Clone, Debug, PartialEq)]
pub struct Project<M = Weight, V = Weight> {
    /// What is multiplied.
    pub input: Input,
    /// By what.
    pub matrix: M,
    /// Of the product.
    pub post_norm: Option<V>,
}

/// Norm, route, and add the chosen experts' weighted outputs to the residual.
#[derive(Clone, Debug, PartialEq)]
pub struct Experts<M = Weight, V = Weight> {
    /// Of the input.
    pub norm: V,
    /// A logit for each expert.
    pub router: M,
    /// Each expert's gate, up and down matrices.
    pub experts: Vec<[M; 3]>,
    /// How many a token uses.
    pub active: usize,
    /// Whether the chosen weights are scaled to sum to one.
    pub renormalize: bool,
}

impl<M, V> Step<M, V> {
    /// The same step with other matrices and vectors. Matrices are visited in the order of use.
    pub fn map<'a, N, W>(
        &'a self,
        mut matrix: impl FnMut(&'a M) -> N,
        mut vector: impl FnMut(&'a V) -> W,
    ) -> Step<N, W> {
        match self {
            Self::Attention(step) => Step::Attention(Attention {
                norm: vector(&step.norm),
                projections: step.projections.each_ref().map(matrix),
                head_norms: step.head_norms.as_ref().map(|norms| norms.each_ref().map(vector)),
                rope: step.rope,
                window: step.window,
                slot: step.slot,
            }),
            Self::Convolution(step) => Step::Convolution(Convolution {
                norm: vector(&step.norm),
                projections: step.projections.each_ref().map(matrix),
                taps: vector(&step.taps),
                slot: step.slot,
            }),
            Self::Up(step) => Step::Up(Up {
                norm: vector(&step.norm),
                gate: step.gate.as_ref().map(&mut matrix),
                up: matrix(&step.up),
            }),
            Self::Project(step) => Step::Project(Project {
                input: step.input,
                matrix: matrix(&step.matrix),
                post_norm: step.post_norm.as_ref().map(vector),
            }),
            Self::Experts(step) => Step::Experts(Experts {
                norm: vector(&step.norm),
                router: matrix(&step.router),
                experts: step.experts.iter().map(|e| e.each_ref().map(&mut matrix)).collect(),
                active: step.active,
                renormalize: step.renormalize,
            }),
        }
    }

    /// Its matrices, in the order of use.
    pub fn matrices(&self) -> Vec<&M> {
        let mut matrices = Vec::new();
        self.map(|matrix| matrices.push(matrix), |_| ());
        matrices
    }
}

impl Program {
    /// Every tensor that the model needs, once.
    pub fn weights(&self) -> Vec<Weight> {
        let mut weights = vec![self.embedding, self.final_norm, self.head];
        weights.extend(self.positions);
        for step in &self.steps {
            weights.extend(step.matrices());
            step.map(|_| (), |vector| weights.push(*vector));
        }
        weights.sort();
        weights.dedup();
        weights
    }
}

impl ModelSpec {
    /// Lowers the spec into steps.
    pub fn lower(&self) -> Program {
        let weight = |role, rows, cols| Weight { layer: 0, role, expert: 0, rows, cols };
        let mut steps = Vec::new();
        for layer in 0..self.layers.len() {
            let [mixer, mixed] = self.lower_mixer(layer);
            let (feed_forward, down) = self.lower_feed_forward(layer);
            steps.push(mixer);
            steps.extend(match self.parallel_residual {
                true => [feed_forward, mixed],
                false => [mixed, feed_forward],
            });
            steps.extend(down);
        }
        let embedding = weight(Role::Embedding, self.vocab, self.width);
        let positions = weight(Role::Positions, self.context, self.width);
        Program {
            embedding,
            positions: self.learned_positions.then_some(positions),
            steps,
            final_norm: weight(Role::FinalNorm, 1, self.width),
            head: if self.tied_head { embedding } else { Weight { role: Role::Head, ..embedding } },
        }
    }

    fn lower_mixer(&self, layer: usize) -> [Step; 2] {
        let weight = |role, rows, cols| Weight { layer, role, expert: 0, rows, cols };
        let (width, mixer) = (self.width, self.layers[layer].mixer);
        let same_kind = |other: &&crate::Layer| {
            std::mem::discriminant(&other.mixer) == std::mem::discriminant(&mixer)
        };
        let slot = self.layers[..layer].iter().filter(same_kind).count();
        let norm = weight(Role::MixerNorm, 1, width);
        let (step, matrix) = match mixer {
            Mixer::Attention { window, rope } => {
                let (queries, keys) = (self.heads * self.head_dim, self.kv_heads * self.head_dim);
                let projections = [(Role::Query, queries), (Role::Key, keys), (Role::Value, keys)]
                    .map(|(role, rows)| weight(role, rows, width));
                let head_norms =
                    [Role::QueryNorm, Role::KeyNorm].map(|r| weight(r, 1, self.head_dim));
                let head_norms = self.head_norms.then_some(head_norms);
                let step = Attention { norm, projections, head_norms, rope, window, slot };
                (Step::Attention(step), weight(Role::AttentionOut, width, queries))
            }
            Mixer::Convolution { taps } => {
                let projections = CONVOLUTION_IN.map(|role| weight(role, width, width));
                let taps = weight(Role::ConvolutionTaps, width, taps);
                let step = Convolution { norm, projections, taps, slot };
                (Step::Convolution(step), weight(Role::ConvolutionOut, width, width))
            }
        };
        let post_norm = self.post_norms.then(|| weight(Role::MixerPostNorm, 1, width));
        [step, Step::Project(Project { input: Input::Mixed, matrix, post_norm })]
    }

    fn lower_feed_forward(&self, layer: usize) -> (Step, Option<Step>) {
        let weight = |role, rows, cols| Weight { layer, role, expert: 0, rows, cols };
        let (width, norm) = (self.width, weight(Role::FeedForwardNorm, 1, self.width));
        match self.layers[layer].feed_forward {
            FeedForward::Dense { hidden } => {
                let gate = self.gated.then(|| weight(Role::Gate, hidden, width));
                let down = Project {
                    input: Input::Hidden,
                    matrix: weight(Role::Down, width, hidden),
                    post_norm: self.post_norms.then(|| weight(Role::FeedForwardPostNorm, 1, width)),
                };
                let up = weight(Role::Up, hidden, width);
                (Step::Up(Up { norm, gate, up }), Some(Step::Project(down)))
            }
            FeedForward::Experts { hidden, count, active, renormalize } => {
                let matrices = [
                    weight(Role::ExpertGate, hidden, width),
                    weight(Role::ExpertUp, hidden, width),
                    weight(Role::ExpertDown, width, hidden),
                ];
                let experts = (0..count).map(|expert| matrices.map(|m| Weight { expert, ..m }));
                let (experts, router) = (experts.collect(), weight(Role::Router, count, width));
                (Step::Experts(Experts { norm, router, experts, active, renormalize }), None)
            }
        }
    }
}
