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

/// Replaces the functions that [`raddle_shaders::check_elements`] names by ones that set the calling lane's elements of
/// their result, which WGSL cannot say. `code` must have its names, and loses them.
pub(crate) fn set_elements(code: &[u32]) -> Vec<u32> {
    let (mut module, mut instructions) = (Module::like(code), instructions(code));
    let (mut replaced, mut scalars) = (Vec::new(), HashMap::new());
    while let Some((opcode, operands)) = instructions.next() {
        match (opcode, operands) {
            (NAME, [id, text @ ..]) => {
                let name = text.iter().flat_map(|word| word.to_le_bytes()).take_while(|&byte| byte != 0);
                replaced.extend(matches!(&Vec::from_iter(name)[..], b"left_of" | b"right_of").then_some(*id));
                continue;
            }
            (TYPE_VECTOR, &[id, scalar, _]) => drop(scalars.insert(id, scalar)),
            _ => {}
        }
        module.push(opcode, operands);
        if let (FUNCTION, &[ty, id, ..]) = (opcode, operands)
            && replaced.contains(&id)
        {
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
    module.0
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
