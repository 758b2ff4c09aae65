//! The short list of coarse steps that every back end executes.

use crate::Routing;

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
    QueryDown,
    QueryDownNorm,
    QueryUp,
    Latent,
    LatentNorm,
    KeyUp,
    ValueUp,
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
    SharedGate,
    SharedUp,
    SharedDown,
    Router,
    RouterBias,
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
    /// Its expert, or for [`Role::KeyUp`] and [`Role::ValueUp`] its head; otherwise zero.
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
            || matches!(
                self.role,
                FeedForwardNorm | FeedForwardPostNorm | QueryDownNorm | LatentNorm
            )
    }

    /// Whether it is one row, which is kept in f32.
    pub fn is_vector(&self) -> bool {
        self.is_norm() || self.role == Role::RouterBias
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
    /// To queries, keys and values.
    pub projections: Projections<M, V>,
    /// Of each query head and each key head.
    pub head_norms: Option<[V; 2]>,
    /// Index into [`ModelSpec::ropes`](crate::ModelSpec::ropes).
    pub rope: Option<usize>,
    /// How many positions a query sees, its own included.
    pub window: Option<usize>,
    /// How many attention steps come before this one.
    pub slot: usize,
}

/// How an [`Attention`] step comes by its queries, keys and values.
#[derive(Clone, Debug, PartialEq)]
pub enum Projections<M = Weight, V = Weight> {
    /// A matrix for each, in that order.
    Direct([M; 3]),
    /// Through a latent that all heads share.
    Latent(LatentProjections<M, V>),
}

/// Attention with the sizes in [`ModelSpec::latent`](crate::ModelSpec::latent). Keys and values are
/// never expanded: each head's query is taken to the latent's space, and its result out of it.
///
/// ```text
/// [c, k]  = latent · x                  c = norm(c)
/// [p, r]  = a head of query · x         or of up · norm(query · x)
/// key     = [k, c]                      the first elements rotate
/// query   = [r, keys[head] · p]         likewise
/// result  = values[head] · (the attention-weighted sum of c)
/// ```
#[derive(Clone, Debug, PartialEq)]
pub struct LatentProjections<M = Weight, V = Weight> {
    /// To the query heads, or to the input of `query_up`.
    pub query: M,
    /// To the latent, and then the rotating part of the key.
    pub latent: M,
    /// Of the latent.
    pub latent_norm: V,
    /// A norm, and a matrix to the query heads.
    pub query_up: Option<(V, M)>,
    /// For each head, from the plain part of its query to the latent's space.
    pub keys: Vec<M>,
    /// For each head, from the latent's space to its result.
    pub values: Vec<M>,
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
    /// How they are chosen and weighted.
    pub routing: Routing,
    /// Added to the scores that choose them, but not to their weights.
    pub bias: Option<V>,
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
                projections: match &step.projections {
                    Projections::Direct(all) => Projections::Direct(all.each_ref().map(matrix)),
                    Projections::Latent(all) => Projections::Latent(LatentProjections {
                        query: matrix(&all.query),
                        latent: matrix(&all.latent),
                        latent_norm: vector(&all.latent_norm),
                        query_up: all.query_up.as_ref().map(|(n, up)| (vector(n), matrix(up))),
                        keys: all.keys.iter().map(&mut matrix).collect(),
                        values: all.values.iter().map(matrix).collect(),
                    }),
                },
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
                bias: step.bias.as_ref().map(vector),
                experts: step.experts.iter().map(|e| e.each_ref().map(&mut matrix)).collect(),
                active: step.active,
                routing: step.routing,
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

    /// How many values those have. Biases are left out, since only a checkpoint tells of them.
    pub fn parameters(&self) -> u64 {
        self.weights().iter().map(|weight| weight.rows as u64 * weight.cols as u64).sum()
    }
}
