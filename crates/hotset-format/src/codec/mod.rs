//! Rows of any type to f32, and f32 to the writable types.

mod quantize;
mod unpack;

use half::{bf16, f16, slice::HalfFloatSliceExt};
pub use unpack::Unpacked;

use crate::{BlockForm, DType, Levels};

/// Values that are converted at a time, on the stack.
const CHUNK: usize = 256;

impl DType {
    /// Decodes a row into `out`, whose length is the number of columns.
    pub fn decode(self, row: &[u8], out: &mut [f32], scratch: &mut Unpacked) {
        match self {
            Self::F32 => bytemuck::cast_slice_mut(out).copy_from_slice(row),
            Self::F16 => {
                // A file need not align its tensors.
                let mut aligned = [f16::ZERO; CHUNK];
                for (bytes, out) in row.chunks(2 * CHUNK).zip(out.chunks_mut(CHUNK)) {
                    bytemuck::cast_slice_mut(&mut aligned[..out.len()]).copy_from_slice(bytes);
                    aligned[..out.len()].convert_to_f32_slice(out);
                }
            }
            Self::BF16 => {
                for (out, bytes) in out.iter_mut().zip(row.as_chunks().0) {
                    *out = f32::from_bits(u32::from(u16::from_le_bytes(*bytes)) << 16);
                }
            }
            _ => self.dequantize(row, out, scratch),
        }
    }

    fn dequantize(self, row: &[u8], out: &mut [f32], parts: &mut Unpacked) {
        let Some(form) = self.block_form() else { return };
        parts.fill(self, row);
        let float = |bits: u16| scale_of(form, bits);
        let group_len = form.group.unwrap_or(self.block_len());
        let groups_log = (self.block_len() / group_len).ilog2();
        let groups = out.chunks_mut(group_len).zip(parts.codes.chunks(group_len));
        for (group, (out, codes)) in groups.enumerate() {
            let multiple = |of: &[i8]| form.group.map_or(1.0, |_| f32::from(of[group]));
            let block = group >> groups_log;
            let scale = float(parts.scales[block]) * multiple(&parts.group_scales);
            let min = match form.mins {
                true => float(parts.mins[block]) * multiple(&parts.group_mins),
                false => 0.0,
            };
            let values = out.iter_mut().zip(codes);
            match form.levels {
                Levels::Offset(zero) => values.for_each(|(out, &code)| {
                    *out = scale * (i32::from(code) - i32::from(zero)) as f32 + min;
                }),
                Levels::Table(table) => values.for_each(|(out, &code)| {
                    *out = scale * f32::from(table[usize::from(code & 15)]);
                }),
            }
        }
    }

    /// No less than the length of the row that `parts` holds, from its scales alone.
    pub fn length_bound(self, parts: &Unpacked) -> f32 {
        let Some(form) = self.block_form() else { return f32::INFINITY };
        let level = match form.levels {
            Levels::Offset(zero) => {
                u32::from(zero).max((1 << form.bits) - 1 - u32::from(zero)) as f32
            }
            Levels::Table(_) => 128.0,
        };
        // With the sign off, the bits of floats order as the values do.
        let peak =
            |all: &[u16]| scale_of(form, all.iter().fold(0, |peak, bits| peak.max(bits & 0x7fff)));
        let multiple = |all: &[i8]| {
            f32::from(all.iter().fold(1, |peak, multiple| multiple.unsigned_abs().max(peak)))
        };
        let largest = level * peak(&parts.scales) * multiple(&parts.group_scales)
            + peak(&parts.mins) * multiple(&parts.group_mins);
        largest * (parts.codes.len() as f32).sqrt()
    }

    /// Encodes `values` into a row of a type in [`Self::WRITABLE`].
    pub fn encode(self, values: &[f32], row: &mut [u8]) {
        match self {
            Self::F32 => row.copy_from_slice(bytemuck::cast_slice(values)),
            Self::F16 => narrow::<f16>(values, row),
            Self::BF16 => narrow::<bf16>(values, row),
            Self::Q8_0 => quantize::blocks(values, row, quantize::q8_0),
            Self::Q4_0 => quantize::blocks(values, row, quantize::q4_0),
            _ => unreachable!("`Precision::check` admits only the writable types"),
        }
    }
}

fn scale_of(form: BlockForm, bits: u16) -> f32 {
    if form.bf16_scales {
        bf16::from_bits(bits).to_f32()
    } else {
        f16::from_bits(bits).to_f32_const()
    }
}

fn narrow<T: bytemuck::Pod>(values: &[f32], row: &mut [u8])
where
    [T]: HalfFloatSliceExt,
{
    let mut aligned = [T::zeroed(); CHUNK];
    for (values, bytes) in values.chunks(CHUNK).zip(row.chunks_mut(2 * CHUNK)) {
        aligned[..values.len()].convert_from_f32_slice(values);
        bytes.copy_from_slice(bytemuck::cast_slice(&aligned[..values.len()]));
    }
}
