"""Read DICOM series and write DICOM results. pydicom is imported only once a DICOM file has been found."""
