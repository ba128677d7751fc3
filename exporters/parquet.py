"""Writing Parquet files, in row groups as rows come."""

import pyarrow as pa
import pyarrow.parquet as pq

from trainprobe.core.schema import FORMAT_VERSION
from trainprobe.exporters.archive import ArchiveExporter, TableWriter
from trainprobe.exporters.files import RawFile

_GROUP_BYTES = 4 << 20
_MOST_CHUNKS = 64
VERSION_KEY = b"trainprobe.format_version"
CHECKSUM_KEY = b"trainprobe.crc32"  # the CRC-32 of all bytes before the footer


class ParquetExporter(ArchiveExporter):
    kind = "parquet"

    def writer(self, file: RawFile, rank: int) -> TableWriter:
        return ParquetWriter(file)


class ParquetWriter:
    """Writes one table's rows to a Parquet file, with a checksum of the file in its footer."""

    def __init__(self, file: RawFile) -> None:
        self._file, file.keeps_crc = file, True
        self._writer: pq.ParquetWriter | None = None
        self._buffered: list[pa.Table] = []
        self._buffered_bytes = 0

    def write(self, rows: pa.Table) -> None:
        """Buffer the rows, and write a row group once about 4 MiB are buffered."""
        self._buffered.append(rows)
        self._buffered_bytes += rows.get_total_buffer_size()
        if self._buffered_bytes >= _GROUP_BYTES:
            self._write_group()
        elif len(self._buffered) >= _MOST_CHUNKS:  # many small tables cost more in objects than in data
            self._buffered = [pa.concat_tables(self._buffered).combine_chunks()]
            self._buffered_bytes = self._buffered[0].get_total_buffer_size()

    def finish(self) -> None:
        """Write the buffered rows, and then the footer with the checksum."""
        if self._buffered:
            self._write_group()
        if self._writer is not None:
            self._writer.add_key_value_metadata({CHECKSUM_KEY: str(self._file.crc)})
            self._writer.close()

    def _write_group(self) -> None:
        """Write all buffered rows as a row group."""
        table, self._buffered, self._buffered_bytes = pa.concat_tables(self._buffered), [], 0
        if self._writer is None:
            self._writer = self._open_writer(table.schema)
        self._writer.write_table(table)

    def _open_writer(self, schema: pa.Schema) -> pq.ParquetWriter:
        """Return a pyarrow writer for the file, with zstd compression and an encoding that suits each column's type."""
        # Floats hold 24 significant bits or fewer, so split into byte streams they compress to half.
        floats = [field.name for field in schema if pa.types.is_floating(field.type)]
        texts = [field.name for field in schema if pa.types.is_dictionary(field.type) or pa.types.is_string(field.type)]
        counts = [field.name for field in schema if pa.types.is_integer(field.type) and "checksum" not in field.name]
        writer = pq.ParquetWriter(
            pa.PythonFile(self._file, "w"),
            schema,
            use_dictionary=texts + counts,
            use_byte_stream_split=floats,
            compression="zstd",
            compression_level=1,
            write_statistics=["attempt", "step"],
            write_page_checksum=True,
            write_batch_size=8192,
            store_schema=False,  # so that other readers get plain strings, not dictionary-encoded ones
        )
        writer.add_key_value_metadata({VERSION_KEY: str(FORMAT_VERSION)})
        return writer
