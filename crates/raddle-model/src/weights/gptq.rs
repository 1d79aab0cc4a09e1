//! Four-bit GPTQ matrices, carried over to block formats without loss.
//!
//! A weight is `scale * (code - zero)`, with an `F16` scale and a 4-bit zero for each output and each group of inputs.
//! Where every zero is 8 that is `Q4_0`. Otherwise `code - zero` takes five bits, which is `Q5_0`. Columns are sorted
//! by group, so that the 32 of a block share their scale.

use raddle_ir::{Blob, DType};

use super::matrix::{Linear, Matrix};
use crate::error::ErrorKind;
use crate::tensors::{Stored, Tensors};

const BLOCK: usize = 32;
/// Codes in a word, the first in the lowest bits.
const PACKED: usize = 8;
const ONES: u32 = 0x1111_1111;

/// The conventions of a checkpoint.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gptq {
    pub zeros: Zeros,
    /// Whether every zero is 8.
    pub is_symmetric: bool,
}

/// How the zeros are stored.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Zeros {
    /// One less than they are: the format `gptq`.
    LessOne,
    /// As they are: the format `gptq_v2`.
    Plain,
}

/// The tensors of one matrix.
struct Packed {
    gptq: Gptq,
    outputs: usize,
    /// `[inputs / 8, outputs]`.
    codes: Blob,
    /// `[groups, outputs / 8]`.
    zeros: Blob,
    /// `[groups, outputs]`.
    scales: Blob,
    /// Each input with its group, sorted by group.
    columns: Vec<(u32, u32)>,
}

impl Gptq {
    /// The matrix whose tensors start with `stem`.
    pub fn claim(self, tensors: &mut Tensors, stem: &str, outputs: u32, inputs: u32) -> Result<Linear, ErrorKind> {
        let (name, index_name) = (format!("{stem}.qweight"), format!("{stem}.g_idx"));
        let (groups, has_index) = (tensors.rows(&format!("{stem}.scales"))?, tensors.contains(&index_name));
        let mut take = |part: &str, type_name: &str, shape: &[u32]| {
            let tensor: Stored = tensors.take(&format!("{stem}.{part}"), shape)?;
            if tensor.type_name == type_name { Ok(tensor.bytes) } else { Err(tensor.unsupported()) }
        };
        let codes = take("qweight", "I32", &[inputs.div_ceil(PACKED as u32), outputs])?;
        let zeros = take("qzeros", "I32", &[groups, outputs.div_ceil(PACKED as u32)])?;
        let scales = take("scales", "F16", &[groups, outputs])?;
        let index = has_index.then(|| take("g_idx", "I32", &[inputs])).transpose()?;

        let group_len = inputs.div_ceil(groups.max(1)).next_multiple_of(BLOCK as u32);
        let group = |input: u32| index.as_ref().map_or(input / group_len, |index| word(index.bytes(), input as usize));
        let mut columns: Vec<(u32, u32)> = (0..inputs).map(|input| (input, group(input))).collect();
        columns.sort_by_key(|&(_, group)| group);
        let is_block = |block: &[(u32, u32)]| block.len() == BLOCK && block[0].1 == block[BLOCK - 1].1;
        if columns.last().is_some_and(|&(_, group)| group >= groups) {
            return Err(ErrorKind::Malformed(format!("{index_name} names a group past the {groups} that there are")));
        } else if !columns.chunks(BLOCK).all(is_block) || (!has_index && inputs.div_ceil(group_len) != groups) {
            return Err(ErrorKind::unsupported(&format!("the group size of {stem}"), "no multiple of 32"));
        }

        let order: Vec<u32> = columns.iter().map(|&(input, _)| input).collect();
        let column_order = (!order.is_sorted()).then(|| Matrix {
            name: index_name,
            dtype: DType::U32,
            rows: inputs,
            cols: 1,
            bytes: Blob::new(order),
        });
        let packed = Packed { gptq: self, outputs: outputs as usize, codes, zeros, scales, columns };
        if self.is_symmetric && !packed.is_symmetric() {
            return Err(ErrorKind::Malformed(format!("the settings say sym, but {stem}.qzeros are not all 8")));
        }
        let sources = [&packed.codes, &packed.zeros, &packed.scales].map(Blob::clone).into();
        let write = move |first: usize, target: &mut [u8]| packed.write(first, target);
        let matrix = Matrix::rearranged(name, self.dtype(), [outputs, inputs], sources, write);
        Ok(Linear { column_order, matrix, bias: None })
    }

    fn dtype(self) -> DType {
        if self.is_symmetric { DType::Q4_0 } else { DType::Q5_0 }
    }
}

impl Packed {
    /// The zero of an output in a group. The one was taken from whole words, so it goes back to them, with its carries.
    fn zero(&self, group: usize, output: usize) -> u32 {
        let stored = word(self.zeros.bytes(), group * self.outputs.div_ceil(PACKED) + output / PACKED);
        let lost = if let Zeros::LessOne = self.gptq.zeros { ONES } else { 0 };
        nibble(stored.wrapping_add(lost), output)
    }

    fn is_symmetric(&self) -> bool {
        let eights = if let Zeros::LessOne = self.gptq.zeros { 7 * ONES } else { 8 * ONES };
        let is_symmetric = self.zeros.bytes().as_chunks().0.iter().all(|&word| word == eights.to_le_bytes());
        self.zeros.release();
        is_symmetric
    }

    /// Fills `target` with the rows from `first` on. Outputs are the inner loops, as they are in the file, so that
    /// those are vectorised.
    fn write(&self, first: usize, target: &mut [u8]) {
        let block_bytes = self.gptq.dtype().block_bytes();
        let row_bytes = self.columns.len() / BLOCK * block_bytes;
        let count = target.len() / row_bytes;
        let (words, scales) = (self.codes.bytes().as_chunks::<4>().0, self.scales.bytes().as_chunks::<2>().0);
        // What turns a code into the block's, and the block's words: each for every output.
        let (mut shifts, mut fifth_bits, mut low_bits) = (vec![0; count], vec![0; count], vec![0; 4 * count]);
        for (block, columns) in self.columns.chunks_exact(BLOCK).enumerate() {
            let group = columns[0].1 as usize;
            if !self.gptq.is_symmetric {
                (first..).zip(&mut shifts).for_each(|(output, shift)| *shift = 16 - self.zero(group, output));
            }
            fifth_bits.fill(0);
            low_bits.fill(0);
            for (column, &(input, _)) in columns.iter().enumerate() {
                let source = &words[input as usize / PACKED * self.outputs + first..][..count];
                // Byte `i` of a block holds the columns `i` and `i + 16`.
                let (low_word, low_at) = (column % 16 / 4, 8 * (column % 4) + 4 * (column / 16));
                let targets = low_bits[low_word * count..].iter_mut().zip(&mut fifth_bits);
                for ((word, shift), (low, fifth)) in source.iter().zip(&shifts).zip(targets) {
                    let code = nibble(u32::from_le_bytes(*word), input as usize) + shift;
                    *low |= (code & 15) << low_at;
                    *fifth |= (code >> 4) << column;
                }
            }
            for (output, row) in target.chunks_exact_mut(row_bytes).enumerate() {
                // Both formats have the scale first and the low bits last, and `Q5_0` the fifth bits between.
                let (scale, rest) = row[block * block_bytes..][..block_bytes].split_at_mut(2);
                scale.copy_from_slice(&scales[group * self.outputs + first + output]);
                let backwards = [3, 2, 1, 0].map(|word| low_bits[word * count + output]);
                let words = backwards.into_iter().chain([fifth_bits[output]]);
                rest.as_chunks_mut()
                    .0
                    .iter_mut()
                    .rev()
                    .zip(words)
                    .for_each(|(bytes, word)| *bytes = word.to_le_bytes());
            }
        }
    }
}

fn word(bytes: &[u8], index: usize) -> u32 {
    u32::from_le_bytes(bytes.as_chunks().0[index])
}

fn nibble(word: u32, index: usize) -> u32 {
    word >> (4 * (index % PACKED)) & 15
}
