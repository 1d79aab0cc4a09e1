//! Rewrites of the SPIR-V that naga makes.

use std::collections::HashMap;

/// The words before a module's first instruction, and the one of them that bounds its ids.
const HEADER_WORDS: usize = 5;
const BOUND: usize = 3;

const UNDEF: u32 = 1;
const NAME: u32 = 5;
const TYPE_VECTOR: u32 = 23;
const FUNCTION: u32 = 54;
const FUNCTION_PARAMETER: u32 = 55;
const FUNCTION_END: u32 = 56;
const ACCESS_CHAIN: u32 = 65;
const COMPOSITE_EXTRACT: u32 = 81;
const COMPOSITE_INSERT: u32 = 82;
const LABEL: u32 = 248;
const RETURN_VALUE: u32 = 254;

/// The functions that [`raddle_shaders::check_elements`] names.
const ELEMENT_FUNCTIONS: [&str; 2] = ["left_of", "right_of"];

/// Each instruction's opcode and operands.
fn instructions(code: &[u32]) -> impl Iterator<Item = (u32, &[u32])> {
    let mut rest = &code[HEADER_WORDS..];
    std::iter::from_fn(move || {
        let (first, operands) = rest.split_off(..(rest.first()? >> 16) as usize)?.split_first()?;
        Some((first & 0xffff, operands))
    })
}

/// A module that is being written.
struct Module(Vec<u32>);

impl Module {
    /// With the header of `code`.
    fn like(code: &[u32]) -> Self {
        Self(code[..HEADER_WORDS].to_vec())
    }

    fn push(&mut self, opcode: u32, operands: &[u32]) {
        self.0.push((1 + operands.len() as u32) << 16 | opcode);
        self.0.extend(operands);
    }

    fn new_id(&mut self) -> u32 {
        self.0[BOUND] += 1;
        self.0[BOUND] - 1
    }

    /// Writes an instruction that has a result of type `ty`, and gives its id.
    fn value(&mut self, opcode: u32, ty: u32, operands: &[u32]) -> u32 {
        let id = self.new_id();
        self.push(opcode, &[&[ty, id], operands].concat());
        id
    }
}

/// Replaces the [`ELEMENT_FUNCTIONS`] by ones that set the calling lane's elements of their result, which WGSL cannot
/// say. `code` must have its names, and loses them.
///
/// It fails if one is missing: left as it is, that would give the right results slowly, and no trial would tell.
pub(crate) fn set_elements(code: &[u32]) -> Result<Vec<u32>, String> {
    let (mut module, mut instructions) = (Module::like(code), instructions(code));
    let (mut names, mut scalars, mut missing) = (HashMap::new(), HashMap::new(), Vec::from(ELEMENT_FUNCTIONS));
    while let Some((opcode, operands)) = instructions.next() {
        match (opcode, operands) {
            (NAME, [id, text @ ..]) => {
                let name = text.iter().flat_map(|word| word.to_le_bytes()).take_while(|&byte| byte != 0);
                names.insert(*id, Vec::from_iter(name));
                continue;
            }
            (TYPE_VECTOR, &[id, scalar, _]) => drop(scalars.insert(id, scalar)),
            _ => {}
        }
        module.push(opcode, operands);
        if let (FUNCTION, &[ty, id, ..]) = (opcode, operands)
            && let Some(index) =
                missing.iter().position(|name| names.get(&id).is_some_and(|own| own == name.as_bytes()))
        {
            missing.remove(index);
            let body = instructions.by_ref().take_while(|&(opcode, _)| opcode != FUNCTION_END);
            let parameters = Vec::from_iter(body.filter(|&(opcode, _)| opcode == FUNCTION_PARAMETER));
            parameters.iter().for_each(|&(opcode, operands)| module.push(opcode, operands));
            let label = module.new_id();
            module.push(LABEL, &[label]);
            let mut matrix = module.value(UNDEF, ty, &[]);
            for index in 0..8 {
                let (_, parameter) = parameters[index as usize / 4];
                let element = module.value(COMPOSITE_EXTRACT, scalars[&parameter[0]], &[parameter[1], index % 4]);
                matrix = module.value(COMPOSITE_INSERT, ty, &[element, matrix, index]);
            }
            module.push(RETURN_VALUE, &[matrix]);
            module.push(FUNCTION_END, &[]);
        }
    }
    missing.first().map_or(Ok(module.0), |name| Err(format!("its SPIR-V has no function named {name} to replace")))
}

/// Rewrites SPIR-V so that no `OpAccessChain` starts from another. It means the same afterwards.
///
/// naga reaches a buffer's elements by two chains, but older validation layers (1.3.239, for one) follow only one from
/// a store back to its variable. They would take every binding for read-only, and find no hazard between shaders.
pub(crate) fn join_access_chains(code: &[u32]) -> Vec<u32> {
    let mut module = Module::like(code);
    // For each chain's result, its variable and then its indices.
    let mut paths = HashMap::<u32, Vec<u32>>::new();
    for (opcode, operands) in instructions(code) {
        if let (ACCESS_CHAIN, &[ty, result, base, ref indices @ ..]) = (opcode, operands) {
            let path = [paths.get(&base).map_or(&[base][..], Vec::as_slice), indices].concat();
            module.push(opcode, &[&[ty, result], &path[..]].concat());
            paths.insert(result, path);
        } else {
            module.push(opcode, operands);
        }
    }
    module.0
}

#[cfg(test)]
mod tests {
    use naga::back::spv::{self, WriterFlags};
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    use raddle_shaders::{Features, MatrixShape, Subgroups};

    use super::*;

    fn trial_source() -> String {
        let features = Features {
            subgroups: Some(Subgroups { min: 32, max: 32, selectable: false }),
            f16: true,
            matrices: vec![MatrixShape { m: 16, n: 16, k: 16 }],
            lane_elements: true,
            ..Features::MINIMAL
        };
        raddle_shaders::check_elements(&features).unwrap().shader.source()
    }

    /// How many elements the rewritten shader sets.
    fn elements_set(source: &str, flags: WriterFlags) -> Result<usize, String> {
        let module = naga::front::wgsl::parse_str(source).unwrap();
        let info = Validator::new(ValidationFlags::all(), Capabilities::all()).validate(&module).unwrap();
        let options = spv::Options { lang_version: (1, 5), flags, ..spv::Options::default() };
        let entry = spv::PipelineOptions { shader_stage: naga::ShaderStage::Compute, entry_point: "main".to_owned() };
        let code = set_elements(&spv::write_vec(&module, &info, &options, Some(&entry)).unwrap())?;
        Ok(instructions(&code).filter(|&(opcode, _)| opcode == COMPOSITE_INSERT).count())
    }

    #[test]
    fn both_functions_are_replaced_even_if_only_one_is_called() {
        let source = trial_source();
        let with_one_call = source.replace("(left_of(numbers", "(loaded_left(numbers");
        assert_ne!(source, with_one_call);
        assert_eq!([source, with_one_call].map(|source| elements_set(&source, WriterFlags::DEBUG)), [Ok(16), Ok(16)]);
    }

    #[test]
    fn a_function_that_is_not_found_is_an_error() {
        let source = trial_source();
        assert!(elements_set(&source, WriterFlags::empty()).unwrap_err().contains("left_of"));
        let renamed = source.replace("right_of", "second_of");
        assert!(elements_set(&renamed, WriterFlags::DEBUG).unwrap_err().contains("right_of"));
    }
}
