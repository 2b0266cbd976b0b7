"""The loop that calls a kernel on each vector of runs, and stages its interleaved buffers.

`@drive(kernel, arguments, scratch, copies, input_count, copy_count, run_count, lane_count)` takes a
row of four 64-bit integers for each copy, inputs first: the address of the array, which is by
`[run, element]`, the offset in the scratch memory, the element count and the element size in bytes.
"""

ELEMENT_SIZES = (1, 2, 4)

# As in XLA, subnormal floats are flushed to zero: arithmetic on them can be 100 times slower.
# On x86 these are bits 15 and 6 of MXCSR, and on AArch64 bit 24 of FPCR.
FLUSH_SUBNORMALS = {
    "x86_64": (
        """%slot = alloca i32
        call void @llvm.x86.sse.stmxcsr(ptr %slot)
        %mode = load i32, ptr %slot
        %flushing = or i32 %mode, 32832
        store i32 %flushing, ptr %slot
        call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
        """store i32 %mode, ptr %slot
        call void @llvm.x86.sse.ldmxcsr(ptr %slot)""",
    ),
    "aarch64": (
        """%mode = call i64 @llvm.aarch64.get.fpcr()
        %flushing = or i64 %mode, 16777216
        call void @llvm.aarch64.set.fpcr(i64 %flushing)""",
        "call void @llvm.aarch64.set.fpcr(i64 %mode)",
    ),
}

COPY_ELEMENT = """
size{size}:
  %value{size} = load i{bits}, ptr %source
  store i{bits} %value{size}, ptr %target
  br label %next_lane"""

DRIVER = """
define internal void @copy_buffers(ptr %copies, i64 %first_row, i64 %end_row, ptr %scratch,
                                   i64 %first_run, i64 %last_run, i64 %lane_count, i1 %is_output) {{
entry:
  br label %row_test
row_test:
  %row = phi i64 [%first_row, %entry], [%next_row, %element_test]
  %next_row = add i64 %row, 1
  %has_row = icmp slt i64 %row, %end_row
  br i1 %has_row, label %row_start, label %exit
row_start:
  %row_pointer = getelementptr [4 x i64], ptr %copies, i64 %row
  %fields = load <4 x i64>, ptr %row_pointer, align 8
  %address = extractelement <4 x i64> %fields, i32 0
  %offset = extractelement <4 x i64> %fields, i32 1
  %count = extractelement <4 x i64> %fields, i32 2
  %size = extractelement <4 x i64> %fields, i32 3
  %array = inttoptr i64 %address to ptr
  %staged = getelementptr i8, ptr %scratch, i64 %offset
  br label %element_test
element_test:
  %element = phi i64 [0, %row_start], [%next_element, %next_lane]
  %next_element = add i64 %element, 1
  %has_element = icmp slt i64 %element, %count
  %first_staged = mul i64 %element, %lane_count
  br i1 %has_element, label %lane_start, label %row_test
lane_start:
  %lane = phi i64 [0, %element_test], [%following_lane, %next_lane]
  %unbounded_run = add i64 %first_run, %lane
  %run = call i64 @llvm.smin.i64(i64 %unbounded_run, i64 %last_run)
  %run_start = mul i64 %run, %count
  %array_index = add i64 %run_start, %element
  %array_bytes = mul i64 %array_index, %size
  %in_array = getelementptr i8, ptr %array, i64 %array_bytes
  %staged_index = add i64 %first_staged, %lane
  %staged_bytes = mul i64 %staged_index, %size
  %in_scratch = getelementptr i8, ptr %staged, i64 %staged_bytes
  %source = select i1 %is_output, ptr %in_scratch, ptr %in_array
  %target = select i1 %is_output, ptr %in_array, ptr %in_scratch
  switch i64 %size, label %size4 [i64 1, label %size1  i64 2, label %size2]
{copy_elements}
next_lane:
  %following_lane = add i64 %lane, 1
  %has_lane = icmp slt i64 %following_lane, %lane_count
  br i1 %has_lane, label %lane_start, label %element_test
exit:
  ret void
}}

define void @drive(ptr %kernel, ptr %arguments, ptr %scratch, ptr %copies, i64 %input_count,
                   i64 %copy_count, i64 %run_count, i64 %lane_count) nounwind {{
entry:
  {enable_flushing}
  %last_run = sub i64 %run_count, 1
  br label %vector
vector:
  %first_run = phi i64 [0, %entry], [%next_run, %vector]
  call void @copy_buffers(ptr %copies, i64 0, i64 %input_count, ptr %scratch,
                          i64 %first_run, i64 %last_run, i64 %lane_count, i1 false)
  %remaining = sub i64 %run_count, %first_run
  %active = call i64 @llvm.smin.i64(i64 %remaining, i64 %lane_count)
  %active_count = trunc i64 %active to i32
  call void %kernel(ptr %arguments, ptr %scratch, i64 %first_run, i32 %active_count)
  call void @copy_buffers(ptr %copies, i64 %input_count, i64 %copy_count, ptr %scratch,
                          i64 %first_run, i64 %last_run, i64 %lane_count, i1 true)
  %next_run = add i64 %first_run, %lane_count
  %has_runs = icmp slt i64 %next_run, %run_count
  br i1 %has_runs, label %vector, label %exit
exit:
  {restore_mode}
  ret void
}}
"""


def emit_driver(architecture: str) -> str:
    enable_flushing, restore_mode = FLUSH_SUBNORMALS[architecture]
    copies = "".join(COPY_ELEMENT.format(size=size, bits=8 * size) for size in ELEMENT_SIZES)
    return DRIVER.format(
        copy_elements=copies, enable_flushing=enable_flushing, restore_mode=restore_mode
    )
