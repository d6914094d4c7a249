// The threads of a row group take each column of their row once, in aligned chunks or singly, and
// reach nothing outside a row or a vector.
#include "streaming/row_piece.h"

#include <gtest/gtest.h>

#include <bit>
#include <numeric>
#include <utility>
#include <vector>

#include "../support/log_uniform.h"
#include "streaming/streaming_grid.h"

namespace freenorm::detail {
namespace {

// Counts how often each column of a row is taken, and checks each access.
class Row {
 public:
  Row(std::int64_t matrix_rows, unsigned row, int width)
      : rows(matrix_rows), index(row), columns(width), taken_(width) {}

  void take_chunk(int column) {
    ASSERT_EQ((std::int64_t{index} * columns + column) % 8, 0);
    ASSERT_GE(column, 0);
    ASSERT_LE(is_ragged(access()) ? column / 4 * 4 + 12 : column + 8, columns);
    for (int i = 0; i < 8; ++i) {
      ++taken_[column + i];
    }
  }

  void take_loose(const RowPiece& piece, int thread) {
    if (const int column = piece.loose_column(thread); column >= 0) {
      ASSERT_TRUE(is_ragged(access()) && thread < kLooseSlots);
      ASSERT_TRUE(piece.begin <= column && column < piece.end);
      ++taken_.at(column);
    }
  }

  // As RowSegment does, in as many pieces as the row needs.
  void take_in_segments(int threads, int chunks_each) {
    const int span = threads * chunks_each * 8;
    int end = 0;
    for (int start = 0; start < chunked_columns(access(), columns); start += span) {
      const RowPiece piece = RowPiece::of(access(), index, columns, start, span);
      ASSERT_EQ(std::exchange(end, piece.end), piece.begin);
      for (int thread = 0; thread < threads; ++thread) {
        take_loose(piece, thread);
        for (int chunk = 0; chunk < chunks_each; ++chunk) {
          const int column = piece.chunks_begin + (chunk * threads + thread) * 8;
          if (column < piece.chunks_end) {
            take_chunk(column);
          }
        }
      }
    }
    EXPECT_EQ(end, columns);
  }

  [[nodiscard]] Access access() const {
    return columns % 8 == 0 ? Access::kChunks : Access::kRagged;
  }

  void expect_each_column_once() const { EXPECT_EQ(std::ranges::count(taken_, 1), columns); }

  std::int64_t rows;
  unsigned index;
  int columns;

 private:
  std::vector<int> taken_;
};

template <class Check>
void for_each_row(Check check) {
  std::mt19937 random(0);
  std::vector<int> widths(1200);
  std::iota(widths.begin(), widths.end(), kFewestRaggedColumns);
  for (int boundary = 2048; boundary <= 40960; boundary += 2048) {
    for (int width = boundary - 9; width <= boundary + 17; ++width) {
      widths.push_back(width);
    }
  }
  for (const int width : widths) {
    for (int trial = 0; trial < 8; ++trial) {
      const std::int64_t rows = log_uniform(30, random) + 1;
      Row row(rows, random() % rows, width);
      check(row);
      ASSERT_FALSE(testing::Test::HasFailure()) << "row " << row.index << " of width " << width;
    }
  }
}

TEST(RowPiece, TheForwardPassTakesEachColumnOnce) {
  for_each_row([](Row& row) {
    const int most = unpacked_chunks(row.access());
    const ForwardGrid shape = ForwardGrid::unpacked(row.rows, row.columns, row.access());
    row.take_in_segments(shape.threads_per_row, most);
    row.expect_each_column_once();
    EXPECT_EQ(shape.chunks_each <= most, chunked_columns(row.access(), row.columns) <= 16384);
  });
}

TEST(RowPiece, TheBackwardPassTakesEachColumnOnce) {
  for_each_row([](Row& row) {
    const StreamingGrid shape = StreamingGrid::of(row.rows, row.columns, row.access(), 132);
    ASSERT_EQ(shape.access, row.access());
    row.take_in_segments(shape.threads_per_row, StreamingGrid::thread_columns(shape.access) / 8);
    row.expect_each_column_once();
  });
}

TEST(RowPiece, APackedRowTakesEachColumnOnce) {
  for_each_row([](Row& row) {
    const auto shape = ForwardGrid::packed(row.rows, row.columns, row.access());
    if (!shape) {
      const bool fills_unpacked_threads =
          row.columns == 512 || (row.columns % 1024 == 0 && row.columns < 16384);
      EXPECT_TRUE(chunked_columns(row.access(), row.columns) > 32768 ||
                  ((row.columns <= 256 || fills_unpacked_threads) && !is_ragged(row.access())));
      return;
    }
    const RowPiece piece = RowPiece::of(row.access(), row.index, row.columns, 0, row.columns);
    for (int thread = 0; thread < shape->threads_per_row; ++thread) {
      row.take_loose(piece, thread);
      const PackedShare share = PackedShare::of(piece, shape->chunks_each, thread);
      for (int chunk = 0; chunk < kPackedChunks && share.has(chunk); ++chunk) {
        row.take_chunk(share.first_column + PackedShare::offset_of(chunk));
      }
    }
    row.expect_each_column_once();
  });
}

TEST(RowPiece, AnEmptyPieceGivesNoThreadAnyColumn) {
  for (int thread = 0; thread < kMaxThreadsPerRow; ++thread) {
    EXPECT_LT(RowPiece{}.loose_column(thread), 0);
    EXPECT_FALSE(PackedShare::of({}, kPackedChunks, thread).has(0));
  }
}

TEST(RowPiece, TheWidestRowEndsInItsLastPiece) {
  constexpr int kColumns = kMaxExtent - 1;
  constexpr int kSpan = 16384;
  constexpr int kStart = (chunked_columns(Access::kRagged, kColumns) - 1) / kSpan * kSpan;
  // A constant expression cannot overflow.
  static_assert(RowPiece::of(Access::kRagged, kMaxExtent - 1, kColumns, kStart, kSpan).end ==
                kColumns);
}

template <class Element>
void expect_each_chunk_of_a_window() {
  std::mt19937 random(0);
  std::array<Element, 12> elements{};
  std::ranges::generate(elements, random);
  const auto window = std::bit_cast<ChunkWindow<sizeof(Element)>>(elements);
  for (int skipped = 0; skipped < 4; ++skipped) {
    const auto chunk = std::bit_cast<std::array<Element, 8>>(window.chunk(skipped));
    EXPECT_TRUE(std::equal(chunk.begin(), chunk.end(), elements.begin() + skipped)) << skipped;
  }
}

TEST(ChunkWindow, GivesTheChunkAtEachOffset) {
  expect_each_chunk_of_a_window<std::uint16_t>();
  expect_each_chunk_of_a_window<std::uint32_t>();
}

TEST(ForwardGrid, ACtaIsWholeWarpsAndALargeRowGroupIsAloneInIt) {
  std::mt19937 random(0);
  for (int trial = 0; trial < 20000; ++trial) {
    const std::int64_t rows = log_uniform(30, random);
    const std::int64_t columns = log_uniform(trial % 2 == 0 ? 12 : 27, random) * 8;
    const ForwardGrid unpacked = ForwardGrid::unpacked(rows, columns, Access::kChunks);
    for (const ForwardGrid& shape :
         {unpacked, ForwardGrid::unpacked(rows, columns - 3, Access::kElements),
          ForwardGrid::packed(rows, columns, Access::kChunks).value_or(unpacked),
          ForwardGrid::packed(rows, columns + kFewestRaggedColumns, Access::kRagged)
              .value_or(unpacked)}) {
      const int threads = shape.threads_per_row;
      ASSERT_TRUE(kMinThreadsPerRow <= threads && threads <= kMaxThreadsPerRow);
      ASSERT_EQ(threads * shape.row_groups % kWarpSize, 0);
      ASSERT_TRUE(kWarpSize % threads == 0 || shape.row_groups == 1);
    }
  }
}

}  // namespace
}  // namespace freenorm::detail
