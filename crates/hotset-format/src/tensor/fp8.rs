//! Matrices of 8-bit floats (E4M3), with a scale for each block of rows and columns.

use std::{ops::Range, sync::Arc};

use half::bf16;

use super::{Form, Tensor};
use crate::{
    DType, Reader, Result, Unpacked,
    checkpoint::Store,
    config::Config,
    error::{invalid, unsupported},
    storage::Storage,
};

/// The rows and columns in a block, if `config` is of an FP8 checkpoint. Any other way of
/// quantizing one is refused.
pub(crate) fn block_size(config: &Config) -> Result<Option<[usize; 2]>> {
    const KEY: &str = "weight_block_size";
    let Some(options) = config.get("quantization_config") else { return Ok(None) };
    let options = Config::default().overlaid(Some(options));
    match options.text("quant_method")?.unwrap_or_default() {
        "fp8" => {}
        other => {
            return Err(unsupported!(
                "`quantization_config` has the method `{other:.80}`; only `fp8` is supported"
            ));
        }
    }
    options.refuse_unless("fmt", "e4m3")?;
    // An explicit `null` means one scale for a whole matrix.
    let otherwise = if options.values.contains_key(KEY) { usize::MAX } else { 128 };
    match options.parse(KEY)?.unwrap_or([otherwise; 2]) {
        [0, _] | [_, 0] => Err(invalid!("`{KEY}` must be two positive numbers")),
        size => Ok(Some(size)),
    }
}

/// A stored matrix whose scales have not been found yet.
pub(crate) struct Codes(Tensor);

impl Codes {
    pub fn stored(storage: &Arc<Storage>, offset: usize, shape: &[usize]) -> Result<Self> {
        Tensor::in_blocks(storage, offset, DType::BF16, shape, (1, 1)).map(Self)
    }
}

/// Adds each of `codes` to `store`, joined with the scales that are there for it.
pub(crate) fn attach_scales(
    config: &Config,
    codes: Vec<(String, Codes)>,
    store: &mut Store,
) -> Result<()> {
    let block = block_size(config)?;
    for (name, Codes(codes)) in codes {
        let block = block.ok_or_else(|| {
            unsupported!("`{name}` is F8_E4M3, but the config has no `quantization_config`")
        })?;
        let scales = format!("{name}_scale_inv");
        let grid =
            store.remove(&scales).ok_or_else(|| invalid!("the tensor `{scales}` is missing"))?;
        let (rows, cols) = (codes.rows().div_ceil(block[0]), codes.cols.div_ceil(block[1]));
        if (grid.rows(), grid.cols) != (rows, cols) {
            return Err(invalid!(
                "`{scales}` has {} x {} values, but `weight_block_size` calls for {rows} x {cols}",
                grid.rows(),
                grid.cols
            ));
        }
        store
            .insert(name, Tensor { form: Form::Scaled(Arc::new(Scales { grid, block })), ..codes });
    }
    Ok(())
}

impl Tensor {
    pub(crate) fn is_scaled(&self) -> bool {
        matches!(self.form, Form::Scaled(_))
    }
}

#[derive(Debug)]
pub(super) struct Scales {
    grid: Tensor,
    /// Rows and columns that share a scale. The last blocks may be smaller.
    block: [usize; 2],
}

impl Scales {
    /// The same, with those of these stored rows in memory.
    pub fn fetch(&self, rows: Range<usize>) -> Result<Self> {
        let blocks = rows.start / self.block[0]..rows.end.div_ceil(self.block[0]);
        // The caller's reader has one buffer, which the codes take.
        let fetched = self.grid.slice(blocks).fetch(&mut Reader::default())?;
        Ok(Self { grid: Tensor { rows: self.grid.rows.clone(), ..fetched }, block: self.block })
    }

    /// The rows of `codes`, scaled and then rounded once, to `dtype`.
    pub fn convert(&self, codes: &Tensor, dtype: DType) -> Tensor {
        let mut bytes = vec![0; codes.rows() * dtype.row_bytes(codes.cols)];
        let rows = bytes.chunks_exact_mut(dtype.row_bytes(codes.cols)).enumerate();
        if dtype == DType::BF16 {
            let mut decode = self.decoder(codes, |value| bf16::from_f32(value).to_le_bytes());
            rows.for_each(|(row, out)| decode(row, out.as_chunks_mut().0));
        } else {
            let (mut decode, mut values) =
                (self.decoder(codes, |value| value), vec![0.0; codes.cols]);
            for (row, out) in rows {
                decode(row, &mut values);
                dtype.encode(&values, out);
            }
        }
        Tensor::from_bytes(dtype, codes.cols, bytes)
    }

    /// Decodes a row at a time through a table for each block, kept while the rows stay in it.
    fn decoder<T: Copy>(
        &self,
        codes: &Tensor,
        round: impl Fn(f32) -> T,
    ) -> impl FnMut(usize, &mut [T]) {
        let unscaled: [f32; 256] = std::array::from_fn(|code| e4m3(code as u8));
        let (mut scales, mut tables, mut made_for) = (vec![0.0; self.grid.cols], Vec::new(), None);
        move |row, out| {
            let band = codes.stored_row(row) / self.block[0];
            if made_for.replace(band) != Some(band) {
                self.grid.dtype.decode(self.grid.row(band), &mut scales, &mut Unpacked::default());
                tables.clear();
                tables
                    .extend(scales.iter().map(|scale| unscaled.map(|value| round(value * scale))));
            }
            let blocks = codes.stored_bytes_of(row).chunks(self.block[1]).zip(&tables);
            for (out, (codes, table)) in out.chunks_mut(self.block[1]).zip(blocks) {
                out.iter_mut().zip(codes).for_each(|(out, &code)| *out = table[usize::from(code)]);
            }
        }
    }
}

/// A sign, four bits of exponent with a bias of 7, and three of mantissa. There is no infinity.
fn e4m3(code: u8) -> f32 {
    let magnitude = match code & 0x7f {
        0x7f => f32::NAN,
        subnormal @ ..8 => f32::from(subnormal) / 512.0,
        normal => f32::from_bits((u32::from(normal) + ((127 - 7) << 3)) << 20),
    };
    if code < 0x80 { magnitude } else { -magnitude }
}
