//! Every format decodes to the same bits as in the `gguf` Python package.

use raddle_quant::DType;
use safetensors::SafeTensors;

#[test]
fn random_blocks_decode_exactly() {
    let file = std::fs::read(concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/data/blocks.safetensors")).unwrap();
    let fixture = SafeTensors::deserialize(&file).unwrap();
    for dtype in DType::WEIGHTS.into_iter().filter(|&dtype| dtype != DType::F32) {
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
