//! A node as a backend sees it: an op, and the shape and layout of each operand.

use crate::graph::{Graph, Node, Origin, TensorInfo};
use crate::op::Op;
use crate::tensor::{Extents, TensorId, TensorType, View};

/// A backend's own layout for a weight matrix.
///
/// Groups of rows are packed on their own and stored one after another, so that a matrix can be packed as it
/// streams in, and split by rows. The last group has the full size even if it has fewer rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HomeLayout {
    /// Rows in a group.
    pub group_rows: u32,
    /// The size of a packed group: a multiple of 4.
    pub group_bytes: u64,
}

impl HomeLayout {
    /// The size of a packed matrix of `rows` rows.
    pub fn bytes(&self, rows: u32) -> u64 {
        u64::from(rows.div_ceil(self.group_rows)) * self.group_bytes
    }
}

/// How a graph uses a weight that it reads only as a matrix or as a table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum MatrixUse {
    /// As the matrix of a matmul or of experts, and perhaps also as the table of a [`Op::GetRows`].
    MatMul,
    /// Only as a table.
    Table,
}

/// An operand of a [`Kernel`].
///
/// Its memory holds the whole tensor, with room for as many rows as the kernel's capacity. Unless it has a home
/// layout, element `(row, col)` is element `row * stride + first_col + col` of that memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Operand {
    /// The type of the view.
    pub ty: TensorType,
    /// The view's first column in its tensor.
    pub first_col: u32,
    /// Elements from one row to the next.
    pub stride: u32,
    /// The layout that the backend chose for this weight, if it chose one.
    pub home: Option<HomeLayout>,
}

impl Operand {
    /// The size of the operand's memory for the rows in `extents`.
    pub fn bytes(&self, extents: &Extents) -> u64 {
        match self.home {
            Some(home) => home.bytes(self.ty.rows.count(extents)),
            None => TensorType { cols: self.stride, ..self.ty }.bytes(extents),
        }
    }
}

/// An op with everything about its operands but their addresses.
#[derive(Clone, Debug, PartialEq)]
pub struct Kernel {
    /// What to compute.
    pub op: Op,
    /// The inputs, then the result if there is one. A result is never a view and overlaps no input.
    pub operands: Vec<Operand>,
    /// How many of the operands are inputs.
    pub inputs: usize,
    /// The most rows that a run may have.
    pub capacity: Extents,
}

impl Graph {
    /// The tensor that owns the memory of each of `node`'s operands.
    pub fn operands<'a>(&'a self, node: &'a Node) -> impl Iterator<Item = TensorId> + 'a {
        node.inputs.iter().map(|input| self.storage(input.tensor)).chain(node.result)
    }

    /// By tensor: how it is used, if it is a weight that is only ever read whole as a matrix or a table. Only those
    /// may have a [`HomeLayout`].
    pub fn matrix_uses(&self) -> Vec<Option<MatrixUse>> {
        let is_weight = |info: &TensorInfo| matches!(info.origin, Origin::Weight(_));
        let mut uses: Vec<_> = self.tensors.iter().map(|info| is_weight(info).then_some(MatrixUse::Table)).collect();
        for node in &self.nodes {
            let matrices = node.op.matrices();
            for (position, &input) in node.inputs.iter().enumerate() {
                let is_matrix = matrices.contains(&position);
                let is_table = position == 0 && matches!(node.op, Op::GetRows { .. });
                let usage = &mut uses[input.tensor.index()];
                if input != self.view(input.tensor) || !(is_matrix || is_table) {
                    *usage = None;
                } else if is_matrix {
                    *usage = usage.and(Some(MatrixUse::MatMul));
                }
            }
        }
        uses
    }

    /// `node` as a kernel for up to `capacity` rows, with the layouts that `home` gives to weights.
    pub fn kernel(&self, node: &Node, capacity: Extents, home: impl Fn(TensorId) -> Option<HomeLayout>) -> Kernel {
        let result = node.result.map(|result| self.view(result));
        self.kernel_of(node.op.clone(), &node.inputs, result.map(|view| self.view_type(view)), capacity, home)
    }

    /// The kernel that a node of `op` over `inputs` would have, or `None` if the inputs do not suit the op.
    pub fn trial_kernel(
        &self,
        op: Op,
        inputs: &[View],
        capacity: Extents,
        home: impl Fn(TensorId) -> Option<HomeLayout>,
    ) -> Option<Kernel> {
        let result = op.result_type(&self.view_types(inputs)).ok()?;
        Some(self.kernel_of(op, inputs, result, capacity, home))
    }

    fn kernel_of(
        &self,
        op: Op,
        inputs: &[View],
        result: Option<TensorType>,
        capacity: Extents,
        home: impl Fn(TensorId) -> Option<HomeLayout>,
    ) -> Kernel {
        let operands = inputs.iter().map(|&view| Operand {
            ty: self.view_type(view),
            first_col: view.first_col,
            stride: self[view.tensor].ty.cols,
            home: home(view.tensor),
        });
        let result = result.map(|ty| Operand { ty, first_col: 0, stride: ty.cols, home: None });
        Kernel { op, operands: operands.chain(result).collect(), inputs: inputs.len(), capacity }
    }
}
