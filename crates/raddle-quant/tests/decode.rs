//! Every format decodes to the same bits as in the `gguf` Python package.

use raddle_quant::{DType, Factor, Place};
use safetensors::SafeTensors;

#[test]
fn random_blocks_decode_exactly() {
    let file = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/blocks.safetensors")).unwrap();
    let fixture = SafeTensors::deserialize(&file).unwrap();
    for dtype in [DType::F16, DType::BF16].into_iter().chain(DType::BLOCKS) {
        let [bytes, expected] = ["bytes", "values"].map(|part| fixture.tensor(&format!("{dtype}.{part}")).unwrap());
        let (expected, _) = expected.data().as_chunks::<4>();
        assert!(expected.len() >= 8 * dtype.block_len());
        let mut found = vec![f32::NAN; expected.len()];
        dtype.decode(bytes.data(), &mut found);
        for (index, (found, &expected)) in found.into_iter().zip(expected).enumerate() {
            let expected = f32::from_le_bytes(expected);
            assert_eq!(found.to_bits(), expected.to_bits(), "{dtype}[{index}] is {found}, not {expected}");
        }
    }
}

#[test]
fn each_bit_of_a_block_belongs_to_one_field() {
    for dtype in DType::BLOCKS {
        let format = dtype.block_format().unwrap();
        let mut owners = vec![0; 8 * format.bytes];
        for bytes in [format.d].into_iter().chain(format.offset.factor()).map(Factor::bytes) {
            owners[8 * bytes.start..8 * bytes.end].iter_mut().for_each(|owners| *owners += 1);
        }
        let fields = [Some(&format.codes), format.scales.as_ref(), format.offset.mins()];
        for part in fields.into_iter().flatten().flat_map(|field| field.parts) {
            for Place { byte, bit } in part.numbers.clone().map(|number| part.place(number)) {
                assert!(bit + part.width <= 8, "{dtype}: {part:?} crosses a byte");
                owners[8 * byte + bit as usize..][..part.width as usize].iter_mut().for_each(|owners| *owners += 1);
            }
        }
        assert!(owners.iter().all(|&owners| owners == 1), "{dtype}: {owners:?}");
    }
}
