// The cooperative matrices, SIDE by SIDE, of `Sum = Left * Right + Sum`.
//
// `coopLoadT` and `coopStoreT` go row by row, `coopLoad` column by column. Strides count the array's vectors.
//
// Rows must start at multiples of 16 bytes, and a tile of halves is only aligned to 8. NVIDIA's driver packs workgroup
// variables in an order of its own, so each one of such a shader has to be a multiple of 16 bytes long.

#if SIDE == 16
alias Left = coop_mat16x16<f16, A>;
alias Right = coop_mat16x16<f16, B>;
alias Sum = coop_mat16x16<f32, C>;
#else
alias Left = coop_mat8x8<f16, A>;
alias Right = coop_mat8x8<f16, B>;
alias Sum = coop_mat8x8<f32, C>;
#end

const SIDE_QUADS = SIDE / 4u;

// Pads a row of halves in workgroup memory to an odd multiple of 16 bytes, which spreads a column over the banks.
const PADDING = 2u;
