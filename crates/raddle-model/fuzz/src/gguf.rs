//! The input is the start of a GGUF file, and zeros are the rest.

#![no_main]

use std::io::Write;

/// Room for the tensors of the small models that seed the corpus.
const FILE_BYTES: u64 = 1 << 20;

libfuzzer_sys::fuzz_target!(|header: &[u8]| {
    let mut file = tempfile::NamedTempFile::new().unwrap();
    file.write_all(header).unwrap();
    // Some files stay short, to reach the errors for a truncated one.
    if header.len() % 8 != 1 {
        file.as_file().set_len(FILE_BYTES).unwrap();
    }
    raddle_model_fuzz::exercise(file.path());
});
