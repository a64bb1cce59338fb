"""Finds the weight gradients that have a non-zero term, by a boolean convolution with 32 pixels in each lane.

Sparse activations give many gradients whose terms are all zero. This proves them zero for a fraction of the cost of
summing those terms.
"""

from jaxlayers._codegen.bits import append_bit, bitwise_and, bitwise_or
from jaxlayers._codegen.control_flow import Variable, loop
from jaxlayers._codegen.copies import loop_vector_groups
from jaxlayers._codegen.memory import Ref, allocate_scratch
from jaxlayers._codegen.offset_tables import OffsetTable, OffsetTableSet, compute_offsets, make_ranges
from jaxlayers._codegen.partition import Task
from jaxlayers._codegen.shapes import count_elements, select_axes
from jaxlayers._codegen.values import Int, Vector, minimum, splat
from jaxlayers._core.integers import ceil_div, round_up
from jaxlayers._ops.conv.cpu.loop_nest import PIXELS
from jaxlayers._ops.conv.cpu.microkernel import Microkernel
from jaxlayers._ops.conv.cpu.packing import InputPacker, pack_output_grad
from jaxlayers._ops.conv.cpu.plan import Buffers
from jaxlayers._ops.conv.cpu.split_reduction import WeightGradPlan
from jaxlayers._ops.conv.descriptor import IN, OUT, SPATIAL, TAPS

_WORD, _PIXELS_PER_WORD = "word", 32


class _BooleanMicrokernel(Microkernel):
    def multiply_accumulate(self, lhs: Vector, rhs: Vector, accumulator: Vector) -> Vector:
        return bitwise_or(bitwise_and(lhs, rhs), accumulator)

    def add_partial_sums(self, lhs: Vector, rhs: Vector) -> Vector:
        return bitwise_or(lhs, rhs)


def compute_term_mask(plan: WeightGradPlan, buffers: Buffers, task: Task, mask: Ref) -> None:
    """Sets a bit in each element of `mask`, which starts as zeros, whose gradient has a non-zero term in `task`."""
    nest, block_shape, microkernel = plan.nest, plan.block, _BooleanMicrokernel(*plan.microkernel)
    packer = InputPacker(nest, block_shape)
    pixel_shape, taps = select_axes(block_shape, PIXELS), select_axes(block_shape, TAPS)
    inputs = {IN: round_up(block_shape[IN], microkernel.lane_count)}
    outputs = {OUT: round_up(block_shape[OUT], microkernel.panel_width)}
    x, dy = allocate_scratch(packer.shape | inputs, SPATIAL[-1]), allocate_scratch(pixel_shape | outputs, SPATIAL[-1])
    max_word_count = ceil_div(count_elements(pixel_shape), _PIXELS_PER_WORD)
    x_words, dy_words = (allocate_scratch({_WORD: max_word_count, **channels}) for channels in (inputs, outputs))
    tap_offsets = OffsetTableSet([compute_offsets(make_ranges(taps), packer.get_tap_strides(x), mask.strides)])
    shapes = [make_ranges(shape) for shape in task.inner_grid.list_block_shapes()]
    x_pixels = OffsetTableSet([compute_offsets(shape, packer.get_cell_strides(x)) for shape in shapes])
    dy_pixels = OffsetTableSet([compute_offsets(shape, dy.strides) for shape in shapes])
    rows = OffsetTable.from_strides(task.outer.size[IN], block_shape[IN], 1, mask.strides[IN])
    for block, _ in task.loop_blocks():
        packer.pack_block(x, buffers.source, block)
        pack_output_grad(nest, dy, buffers.result, block, padded_shape={})
        shape_index = task.inner_grid.get_shape_index(block)
        word_count = _pack_nonzero_bits(dy_words, dy, dy_pixels.select_table(shape_index), outputs[OUT])
        words = OffsetTable.from_strides(word_count, max_word_count, inputs[IN], outputs[OUT])
        for x_offset, mask_offset in tap_offsets.select_table(0).loop_rows():
            _pack_nonzero_bits(x_words, x.offset_by(x_offset), x_pixels.select_table(shape_index), inputs[IN])
            for origin in microkernel.loop_panels(block.size):
                output = mask.offset_by(mask_offset).at(origin)
                microkernel.multiply_panel(output, x_words, dy_words.at(origin), rows, words, accumulate=True)


def _pack_nonzero_bits(words: Ref, packed: Ref, pixels: OffsetTable, channel_count: int) -> Int:
    """Stores a bit for each of `pixels` in each channel of `words`, and returns the number of words in a channel."""
    word_count = ceil_div(pixels.length, _PIXELS_PER_WORD)
    for index in loop(word_count):
        skipped = index * _PIXELS_PER_WORD
        start, length = pixels.start + skipped, minimum(pixels.length - skipped, _PIXELS_PER_WORD)
        word_pixels = pixels._replace(start=start, length=length)
        rows = [ref.view({"channel": 1}) for ref in (words.at({_WORD: index}), packed)]
        for group in loop_vector_groups({"channel": channel_count}, *rows):
            bits = [Variable(splat(0)) for _ in group]
            for (offset,) in word_pixels.loop_rows():
                for word, ((_, values), _) in zip(bits, group, strict=True):
                    word.value = append_bit(word.value, ~values.offset_by(offset).load().equals(0))
            for word, ((target, _), _) in zip(bits, group, strict=True):
                target.store(word.value)
    return word_count
