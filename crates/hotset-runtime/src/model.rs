//! What every worker reads during a pass: the steps, the shards and the rotary tables.

use std::{io, sync::Arc};

use hotset_format::{Activation, Checkpoint, DType, Input, ModelSpec, Rope, Step, Unpacked};
use hotset_kernels::{self as kernels, Kernels, Layout, Tiles};
use hotset_plan::{Plan, Sharded, layout_of};

use crate::{
    Result,
    buffer::Buffer,
    pass::Row,
    screen::Screen,
    shard::{Item, Shard},
    stream::Streamer,
    table::Table,
};

pub(crate) struct Model {
    pub checkpoint: Arc<Checkpoint>,
    pub spec: ModelSpec,
    pub plan: Plan,
    pub kernels: Kernels,
    /// The plan's steps, with indices into `items`.
    pub steps: Vec<Step<usize, usize>>,
    pub items: Vec<Item>,
    pub final_norm: usize,
    /// The last step that mixes positions. After it, rows that give no output can be dropped.
    pub last_mixer: usize,
    pub activation: kernels::Activation,
    /// With the type that its rows are rounded to.
    pub embedding: (Table, DType),
    pub positions: Option<Table>,
    pub ropes: Vec<RopeTable>,
    /// One for each worker.
    pub shards: Vec<Shard>,
    /// The whole head, as each worker's only item. Packed when it is first needed.
    pub head: Vec<Shard>,
    pub screen: Option<Screen>,
    /// Present where the layers' matrices are not in the shards.
    pub streamer: Option<Streamer>,
}

impl Model {
    /// Everything but the shards, which the workers pack.
    pub fn new(checkpoint: Arc<Checkpoint>, plan: Plan, kernels: Kernels) -> Result<Self> {
        let items = std::cell::RefCell::new(Vec::new());
        let add = |item| {
            items.borrow_mut().push(item);
            items.borrow().len() - 1
        };
        let index = |step: &Step<Sharded, _>| {
            step.map(|m| add(Item::Matrix(m.clone())), |v| add(Item::Vector(*v)))
        };
        let steps: Vec<_> = plan.steps.iter().map(index).collect();
        let (spec, program) = (checkpoint.spec().clone(), checkpoint.program());
        let final_norm = add(Item::Vector(program.final_norm));
        let mixes = |step: &Step<_, _>| matches!(step, Step::Attention(_) | Step::Convolution(_));
        Ok(Self {
            last_mixer: steps.iter().rposition(mixes).unwrap_or(0),
            activation: match spec.activation {
                Activation::Silu => kernels::Activation::Silu,
                Activation::Gelu => kernels::Activation::Gelu,
                Activation::GeluTanh => kernels::Activation::GeluTanh,
                Activation::Relu => kernels::Activation::Relu,
            },
            embedding: (Table::new(checkpoint.tensor(&program.embedding))?, plan.embedding_dtype),
            positions: program
                .positions
                .map(|weight| Table::new(checkpoint.tensor(&weight)))
                .transpose()?,
            ropes: spec
                .ropes
                .iter()
                .map(|rope| RopeTable::new(rope, spec.head_dim, plan.context))
                .collect::<io::Result<_>>()?,
            items: items.into_inner(),
            shards: Vec::new(),
            head: Vec::new(),
            screen: None,
            streamer: None,
            checkpoint,
            spec,
            plan,
            kernels,
            steps,
            final_norm,
        })
    }

    #[inline]
    pub fn matrix(&self, item: usize) -> &Sharded {
        self.items[item].matrix()
    }

    #[inline]
    pub fn layout(&self, item: usize) -> Layout {
        self.shards[0].part(item).layout()
    }

    /// The screen, if its exact rows are the embedding's.
    #[inline]
    pub fn tied_screen(&self) -> Option<&Screen> {
        self.screen.as_ref().filter(|_| self.spec.tied_head)
    }

    /// Reads the embeddings that `rows` need.
    pub fn load_embeddings(&mut self, rows: &[Row]) -> Result<()> {
        if self.tied_screen().is_none() {
            self.embedding.0.load(rows.iter().map(|row| row.token as usize))?;
        }
        let positions = rows.iter().map(|row| row.position);
        self.positions.as_mut().map_or(Ok(()), |table| table.load(positions))
    }

    /// Starts the residual of `row`. `line` is as long, and the rest is scratch space for a row.
    #[inline]
    pub fn embed(
        &self,
        row: &Row,
        [out, line]: [&mut [f32]; 2],
        (encoded, unpacked): (&mut Vec<u8>, &mut Unpacked),
    ) {
        let ((table, dtype), token) = (&self.embedding, row.token as usize);
        let (stored, bytes) = match self.tied_screen() {
            Some(screen) => (*dtype, screen.exact_row(token)),
            None => table.row(token),
        };
        stored.decode(bytes, out, unpacked);
        if stored != *dtype {
            encoded.resize(dtype.row_bytes(out.len()), 0);
            dtype.encode(out, encoded);
            dtype.decode(encoded, out, unpacked);
        }
        if self.spec.embedding_scale != 1.0 {
            self.kernels.scale(out, self.spec.embedding_scale);
        }
        if let Some((stored, bytes)) = self.positions.as_ref().map(|table| table.row(row.position))
        {
            stored.decode(bytes, line, unpacked);
            self.kernels.add_scaled(out, 1.0, line);
        }
    }

    /// How far ahead to prefetch weights.
    pub fn lookahead(&self) -> usize {
        // Others use the cache too, so a model that fills it does not stay in it.
        let is_small =
            self.plan.workers.iter().all(|worker| 4 * worker.weight_bytes < 3 * worker.budget);
        if is_small { Tiles::CACHE_LOOKAHEAD } else { Tiles::RAM_LOOKAHEAD }
    }

    pub fn head_layout(&self) -> Layout {
        layout_of(self.plan.head.dtype)
    }

    /// The matrix that reads what step `index` leaves in [`Input::Hidden`].
    pub fn down_after(&self, index: usize) -> usize {
        let down = self.steps[index..].iter().find_map(|step| match step {
            Step::Project(step) if step.input == Input::Hidden => Some(step.matrix),
            _ => None,
        });
        down.expect("lowering follows each `Up` with its projection")
    }
}

/// Each position's turn, in the form that [`Kernels::rotate`] takes. Filled as sequences grow.
pub(crate) struct RopeTable {
    frequencies: Vec<f32>,
    magnitude: f32,
    /// The elements that rotate, and those after them that fill a vector.
    len: usize,
    values: Buffer<f32>,
    positions: usize,
}

impl RopeTable {
    fn new(rope: &Rope, head_dim: usize, context: usize) -> io::Result<Self> {
        let len = rope.dims.next_multiple_of(kernels::TILE_ROWS).min(head_dim);
        let values = Buffer::new(context * 2 * len)?;
        Ok(Self {
            frequencies: rope.frequencies(),
            magnitude: rope.magnitude,
            len,
            values,
            positions: 0,
        })
    }

    pub fn extend_to(&mut self, positions: usize) {
        for position in self.positions..positions {
            let (cosines, sines) =
                self.values[2 * self.len * position..][..2 * self.len].split_at_mut(self.len);
            cosines.fill(1.0);
            let pairs = cosines.as_chunks_mut().0.iter_mut().zip(sines.as_chunks_mut().0);
            for ((cosines, sines), frequency) in pairs.zip(&self.frequencies) {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                (*cosines, *sines) =
                    ([cos * self.magnitude; 2], [-sin * self.magnitude, sin * self.magnitude]);
            }
        }
        self.positions = self.positions.max(positions);
    }

    #[inline]
    pub fn at(&self, position: usize) -> (&[f32], &[f32]) {
        self.values[2 * self.len * position..][..2 * self.len].split_at(self.len)
    }
}
